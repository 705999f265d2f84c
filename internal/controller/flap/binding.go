package flap

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// binding tells whether an LBBinding can do without its flapping peers.
type binding struct {
	object *v1alpha1.LBBinding
	// selectors are those of the spec and the applied spec, which differ while an edit is pending or refused.
	selectors []labels.Selector
	// indexedBy has the label under which each selector is in the labelIndex.
	indexedBy []label
	// flapping and steady name selected peers. steady is nil while flapping is empty, so that a
	// binding costs nothing until one of its peers flaps.
	flapping, steady sets.Set[string]
}

func selectorsOf(object *v1alpha1.LBBinding) (selectors []labels.Selector) {
	for _, spec := range []*v1alpha1.LBBindingSpec{&object.Spec, object.Status.AppliedSpec} {
		if spec != nil && spec.PeerSelector != nil {
			_, selector := membership.SelectorOf(object.Namespace, spec)
			selectors = append(selectors, selector)
		}
	}
	return slices.CompactFunc(selectors, sameSelector)
}

func sameSelector(a, b labels.Selector) bool { return a.String() == b.String() }

// maySelect tells whether either selector matches the peer.
func (b *binding) maySelect(p *peer) bool {
	return slices.ContainsFunc(b.selectors, func(s labels.Selector) bool { return s.Matches(labels.Set(p.object.Labels)) })
}

// reliesOn tells whether the peer is steady, and both selectors match it.
func (b *binding) reliesOn(p *peer) bool {
	return p.isSteady() && !slices.ContainsFunc(b.selectors, func(s labels.Selector) bool { return !s.Matches(labels.Set(p.object.Labels)) })
}

func (b *binding) trustsHealthCheck() bool {
	const trust = v1alpha1.LivenessLossTrustHealthCheck
	applied := b.object.Status.AppliedSpec
	return b.object.Spec.OnLivenessLoss == trust || applied != nil && applied.OnLivenessLoss == trust
}

// hasSteadyBackend tells whether a peer that does not flap gets the binding's connections. Status
// does not say which peers fail the balancer's check, so it assumes that the steady ones do.
func (b *binding) hasSteadyBackend() bool {
	status := &b.object.Status
	if status.Backends == nil || status.Backends.Ready == 0 {
		return false
	}
	usable := len(b.steady) - int(status.Backends.Failing)
	for _, skipped := range status.Skipped {
		if b.steady.Has(skipped.Name) {
			usable--
		}
	}
	return usable > 0
}
