package integration

import (
	"context"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func allowing(allow providerconfig.Allow) func(*options.Options) {
	return func(o *options.Options) { o.ExtraProviders["fake"].Allow = allow }
}

func TestABindingThatWasNeverAllowedCausesNoProviderCall(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain })
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	s.deleteBinding("web")
	eventually(t, s.bindingGone("web"))
	s.server.tweak = allowing(providerconfig.Allow{Namespaces: []string{}})
	s.server.restart(t)
	before := s.server.cloud.callsFor(s.key("web"))

	s.addBinding("web")
	// A second finalizer keeps the binding readable after the server has removed its own.
	s.patchBinding("web", `{"metadata":{"finalizers":["example.com/keep"]}}`)
	eventually(t, s.bindingIs("web", "Accepted", "False/NotAllowed"))
	s.deleteBinding("web")
	eventually(t, func() error {
		if len(s.binding("web").Finalizers) > 1 {
			return errors.New("the server's finalizer is still there")
		}
		return nil
	})
	must(t, hasCondition(s.binding("web").Status.Conditions, "Accepted", "False/NotAllowed"))
	if diff := cmp.Diff(before, s.server.cloud.callsFor(s.key("web"))); diff != "" {
		t.Errorf("the provider was called:\n%s", diff)
	}
	must(t, s.sendsTo("web", "a")())
}

func TestDeletionDoesNotUseAnEditThatWasNotAllowed(t *testing.T) {
	t.Parallel()
	s := newServer(t, allowing(providerconfig.Allow{Ports: []providerconfig.PortRange{"80"}})).newNamespace(t)
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Programmed", "True/Programmed"))
	s.patchBinding("web", `{"spec":{"ports":[{"port":81}]}}`)
	eventually(t, s.bindingIs("web", "Accepted", "False/NotAllowed"))
	s.server.cloud.inject(s.key("web"), fault{do: func(context.Context, string) error { return errors.New("away") }})
	s.deleteBinding("web")
	eventually(t, s.bindingIs("web", "Programmed", "False/ProviderError", "away"))
	must(t, s.bindingIs("web", "Accepted", "False/NotAllowed")())

	s.server.cloud.inject(s.key("web"), fault{})
	eventually(t, s.bindingGone("web"))
	if calls := s.server.cloud.callsFor(s.key("web")); calls[len(calls)-1] != "delete 80" {
		t.Errorf("the calls were %v", calls)
	}
}

func TestAHalfMadeBalancerIsDeletedAfterItsNamespaceIsDisallowed(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.stopAfterFirstEnsure("web", func() {})
	s.server.tweak = allowing(providerconfig.Allow{Namespaces: []string{}})
	must(t, s.server.start())
	eventually(t, s.bindingIs("web", "Accepted", "False/NotAllowed"))
	s.deleteBinding("web")
	eventually(t, s.bindingGone("web"))
	if left := s.server.cloud.find(s.key("web")); len(left) > 0 {
		t.Errorf("leaked %v", left)
	}
}
