package integration

import (
	"context"
	"errors"
	"testing"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// barePlugin has the optional method Connected but answers ErrUnsupported, as a remote plug-in without it
// does.
type barePlugin struct{ *fakeCloud }

func (barePlugin) Connected(context.Context, provider.Ref) ([]string, error) {
	return nil, errors.ErrUnsupported
}

func TestADrainSaysWhenAPluginReportsNoConnections(t *testing.T) {
	t.Parallel()
	s := newServer(t, func(o *options.Options) {
		o.ExtraProviders["bare"] = &providerconfig.Provider{Provider: barePlugin{newFakeCloud()}}
	}).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.Provider, spec.DrainTimeoutSeconds = "bare", new(int32(600)) })
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	s.patchPeer("a", `{"spec":{"drain":true}}`)
	eventually(t, s.peerIs("a", "Drained", "False/Draining", "does not report connections"))
}
