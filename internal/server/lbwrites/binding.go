package lbwrites

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// warningTimeout bounds the time that a write spends on its warnings. After that it goes on without them.
const warningTimeout = 2 * time.Second

// WarningsForBinding says why the leader will refuse a valid binding's spec, as far as that can be told beforehand.
func (p *Providers) WarningsForBinding(ctx context.Context, binding *peering.LBBinding) []string {
	ctx, cancel := context.WithTimeout(ctx, warningTimeout)
	defer cancel()
	var spec v1alpha1.LBBindingSpec
	err := scheme.Scheme.Convert(&binding.Spec, &spec, nil)
	if err == nil {
		err = p.checkBinding(ctx, binding, &spec)
	}
	if refusal := asRefusal(err); refusal != nil && refusal.Reason == v1alpha1.ReasonPoolExhausted {
		return []string{"this binding may have to wait: " + refusal.Message}
	} else if refusal != nil {
		return []string{"this spec will be refused: " + refusal.Message}
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot tell whether a binding will be refused", "binding", klog.KObj(binding))
	}
	if opened := p.Opened[spec.Provider]; opened != nil && opened.RunsInServer() && p.HasJoinedReplicas != nil && p.HasJoinedReplicas() {
		return []string{fmt.Sprintf("the provider %s runs inside the replica that leads, so this balancer is not highly available; "+
			"use the provider of some balancer hosts, from: kubectl peering invite balancer", spec.Provider)}
	}
	return nil
}

func asRefusal(err error) (refusal *provider.RefusedError) {
	errors.As(err, &refusal)
	return refusal
}

// checkBinding makes the checks of the binding controller, in the same order.
func (p *Providers) checkBinding(ctx context.Context, binding *peering.LBBinding, spec *v1alpha1.LBBindingSpec) error {
	namespace := binding.Namespace
	var objects []*v1alpha1.LBProvider
	opened := p.Opened[spec.Provider]
	if opened == nil {
		var err error
		if objects, err = p.list(ctx); err != nil {
			return err
		}
	}
	allows := p.allowLists(namespace, objects)
	allow, known := allows[spec.Provider]
	if !known {
		return unknownProvider(namespace, spec.Provider, allows)
	}
	if spec.NodeSelector != nil && p.standalone() {
		return provider.Unsupported("spec.nodeSelector: a standalone server has no Nodes; use spec.peerSelector")
	}
	if err := allow.Check(namespace, spec); err != nil {
		return err
	}
	if opened == nil {
		return p.checkAddresses(ctx, named(objects, spec.Provider), binding, spec)
	}
	// A provider's Check changes nothing and does no I/O, so a replica that does not lead may call it.
	caller := providerconfig.Caller{
		Name: spec.Provider, Provider: opened,
		Leading: func() bool { return true }, Observe: func(string, providerconfig.Verb, error, time.Duration) {},
	}
	_, err := caller.Do(ctx, providerconfig.Call{
		Verb: providerconfig.Check, AllowedBefore: true, Request: provider.Request{Balancer: provider.Balancer{Spec: convert.Spec(spec)}},
	})
	return err
}

// allowLists returns each provider's allow list for use in a namespace. Mirrors
// count, since they show the providers that only the leader has in its file.
func (p *Providers) allowLists(namespace string, objects []*v1alpha1.LBProvider) map[string]providerconfig.Allow {
	allows := map[string]providerconfig.Allow{}
	for _, object := range objects {
		if ready := meta.FindStatusCondition(object.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Reason == v1alpha1.ReasonNotConfigured {
			// This mirror has outlived its provider.
			continue
		}
		allow := providerconfig.AllowFromAPI(&object.Spec.Allow, p.NamespaceLabels)
		// A namespace that was made a moment ago may not be cached yet. The other rules can still be checked.
		if err := allow.CheckNamespace(namespace, object.Name); err != nil && asRefusal(err) == nil {
			allow.NamespaceSelector = nil
		}
		allows[object.Name] = allow
	}
	for name, opened := range p.Opened {
		allows[name] = opened.Allow
	}
	return allows
}

func unknownProvider(namespace, name string, allows map[string]providerconfig.Allow) error {
	open := slices.DeleteFunc(slices.Sorted(maps.Keys(allows)), func(other string) bool {
		allow := allows[other]
		return allow.CheckNamespace(namespace, other) != nil
	})
	return &provider.RefusedError{Reason: v1alpha1.ReasonUnknownProvider, Message: fmt.Sprintf(
		"spec.provider: there is no provider named %s; open to the namespace %s: %s", name, namespace, cmp.Or(strings.Join(open, ", "), "none"))}
}
