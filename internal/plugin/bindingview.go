package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// The states in which a backend is shown.
const (
	stateReady    = "Ready"
	stateNotReady = "NotReady"
	stateDraining = "Draining"
	stateDrained  = "Drained"
	stateSkipped  = "Skipped"
)

// bindingView is a binding with the peers that it selects, in order of name.
type bindingView struct {
	binding  *v1alpha1.LBBinding
	backends []backend
	// provider is the status of the binding's LBProvider. Only status reads it.
	provider v1alpha1.LBProviderStatus

	// live is the leader's view of the backends, by name. It is nil if that has not been read, is not
	// served or not allowed, or if reading it failed with liveErr.
	live    map[string]*v1alpha1.BackendStatus
	liveErr error
}

type backend struct {
	peer          *v1alpha1.PeerEndpoint
	state, reason string
}

// readBindings reads one binding, or all if name is empty, with their peers.
func (e *env) readBindings(ctx context.Context, namespace, name string) ([]bindingView, error) {
	var bindings []v1alpha1.LBBinding
	var wanted metav1.ListOptions
	if name != "" {
		binding, err := e.client.LBBindings(namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		bindings = append(bindings, *binding)
		// newBindingView reports a bad selector.
		if selector, err := metav1.LabelSelectorAsSelector(bindingView{binding: binding}.spec().PeerSelector); err == nil {
			wanted.LabelSelector = selector.String()
		}
	} else {
		list, err := e.client.LBBindings(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		bindings = list.Items
	}
	list, err := e.client.PeerEndpoints(namespace).List(ctx, wanted)
	if err != nil {
		return nil, err
	}
	peers := byNamespace(list.Items)
	views := make([]bindingView, len(bindings))
	for i := range bindings {
		if views[i], err = newBindingView(&bindings[i], peers[bindings[i].Namespace]); err != nil {
			return nil, err
		}
	}
	return views, nil
}

func newBindingView(binding *v1alpha1.LBBinding, peers []*v1alpha1.PeerEndpoint) (bindingView, error) {
	b := bindingView{binding: binding}
	selector, err := metav1.LabelSelectorAsSelector(b.spec().PeerSelector)
	if err != nil {
		return b, fmt.Errorf("the peerSelector of lbbinding/%s: %w", binding.Name, err)
	}
	for _, peer := range peers {
		if selector.Matches(labels.Set(peer.Labels)) {
			b.backends = append(b.backends, newBackend(binding, peer))
		}
	}
	slices.SortFunc(b.backends, func(x, y backend) int { return cmp.Compare(x.peer.Name, y.peer.Name) })
	return b, nil
}

// spec returns the spec that the balancer runs with. It differs from binding.Spec after an edit
// that the provider refused.
func (b bindingView) spec() *v1alpha1.LBBindingSpec {
	return cmp.Or(b.binding.Status.AppliedSpec, &b.binding.Spec)
}

func newBackend(binding *v1alpha1.LBBinding, peer *v1alpha1.PeerEndpoint) backend {
	for _, skipped := range binding.Status.Skipped {
		if skipped.Name == peer.Name {
			return backend{peer, stateSkipped, skipped.Reason}
		}
	}
	ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady)
	switch {
	case ready == nil:
		return backend{peer, stateNotReady, v1alpha1.ReasonPending}
	case ready.Status == metav1.ConditionTrue:
		return backend{peer, stateReady, ""}
	case meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionDrained):
		return backend{peer, stateDrained, ready.Reason}
	case ready.Reason == v1alpha1.ReasonDraining:
		return backend{peer, stateDraining, ready.Reason}
	}
	return backend{peer, stateNotReady, ready.Reason}
}
