package hostadmission

import (
	"context"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/namespace/lifecycle"

	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// exempt tells whether a request skips the named plugin.
func exempt(plugin string, a admission.Attributes, fromServer bool) bool {
	if a.GetSubresource() == "lease" {
		// A slow or dead webhook must not decide which peers look alive.
		return true
	}
	if a.GetSubresource() == "targets" {
		// This is a read. It reaches admission only because it is served as a CONNECT.
		return true
	}
	// The server's own writes only record facts and finish what a user was allowed to
	// start, and no user would see a refusal. But even the server must create nothing
	// in a namespace that is being deleted.
	return fromServer && plugin != lifecycle.PluginName && !actsForService(a)
}

// actsForService tells whether a write by the server creates a binding or changes
// its balancer. The server does that only on behalf of a LoadBalancer Service, which
// must not be a way around the rules for bindings. A refusal becomes an Event on the Service.
func actsForService(a admission.Attributes) bool {
	binding, ok := a.GetObject().(*peering.LBBinding)
	if !ok || a.GetSubresource() != "" {
		return false
	}
	old, ok := a.GetOldObject().(*peering.LBBinding)
	if !ok {
		return true
	}
	// The server sets Retain when it hands a Service over to another controller.
	spec := binding.Spec
	spec.DeletionPolicy = old.Spec.DeletionPolicy
	return !equality.Semantic.DeepEqual(spec, old.Spec)
}

// exempting wraps a plugin so that it does not see exempt writes.
type exempting struct {
	admission.Interface
	name string
}

var (
	_ admission.MutationInterface   = exempting{}
	_ admission.ValidationInterface = exempting{}
)

func (e exempting) Admit(ctx context.Context, a admission.Attributes, o admission.ObjectInterfaces) error {
	if plugin, ok := e.Interface.(admission.MutationInterface); ok && !exempt(e.name, a, auth.IsServer(ctx)) {
		return plugin.Admit(ctx, a, o)
	}
	return nil
}

func (e exempting) Validate(ctx context.Context, a admission.Attributes, o admission.ObjectInterfaces) error {
	if plugin, ok := e.Interface.(admission.ValidationInterface); ok && !exempt(e.name, a, auth.IsServer(ctx)) {
		return plugin.Validate(ctx, a, o)
	}
	return nil
}
