package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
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
}

type backend struct {
	peer          *v1alpha1.PeerEndpoint
	state, reason string
}

// readBindings reads one binding, or all if name is empty, with their peers.
func (e *env) readBindings(ctx context.Context, namespace, name string) ([]bindingView, error) {
	var bindings []v1alpha1.LBBinding
	if name != "" {
		binding, err := e.client.LBBindings(namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		bindings = append(bindings, *binding)
	} else {
		list, err := e.client.LBBindings(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		bindings = list.Items
	}
	list, err := e.client.PeerEndpoints(namespace).List(ctx, metav1.ListOptions{})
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

// serving returns the names of the peers that get new connections. That includes lost peers while
// the binding keeps them under onLivenessLoss: KeepBackends.
func (b bindingView) serving() []string {
	degraded := meta.FindStatusCondition(b.binding.Status.Conditions, v1alpha1.ConditionDegraded)
	keepsLost := degraded != nil && degraded.Reason == v1alpha1.ReasonLivenessLost
	lost := []string{v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonUnreachable}
	var names []string
	for _, backend := range b.backends {
		kept := keepsLost && slices.Contains(lost, backend.reason)
		if (backend.state == stateReady || kept) && ptr.Deref(backend.peer.Spec.Weight, 1) > 0 {
			names = append(names, backend.peer.Name)
		}
	}
	return names
}

// isLastServing reports whether the peer is the only one that gets new connections.
func (b bindingView) isLastServing(peer string) bool {
	serving := b.serving()
	if b.binding.DeletionTimestamp != nil || !slices.Contains(serving, peer) {
		return false
	}
	// status.skipped is truncated. When it is full, serving may include skipped peers, so go by the
	// server's count.
	if status := b.binding.Status; len(status.Skipped) >= bounds.Skipped && status.Backends != nil && status.Backends.Ready <= 1 {
		return true
	}
	return len(serving) == 1
}
