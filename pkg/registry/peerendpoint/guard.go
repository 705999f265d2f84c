package peerendpoint

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic/registry"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// roleGuard keeps peers with the role label for the server. Requests and
// credentials are sent to their addresses, so RBAC on a namespace is not enough.
type roleGuard struct {
	isServer func(context.Context) bool
}

func finish(context.Context, bool) {}

func hasRole(peer *peering.PeerEndpoint) bool {
	_, ok := peer.Labels[v1alpha1.LabelRole]
	return ok
}

func (g roleGuard) beginCreate(ctx context.Context, obj runtime.Object, _ *metav1.CreateOptions) (registry.FinishFunc, error) {
	return finish, g.check(ctx, obj.(*peering.PeerEndpoint), "create")
}

func (g roleGuard) beginUpdate(ctx context.Context, obj, oldObj runtime.Object, _ *metav1.UpdateOptions) (registry.FinishFunc, error) {
	peer, old := obj.(*peering.PeerEndpoint), oldObj.(*peering.PeerEndpoint)
	if !hasRole(old) {
		return finish, g.check(ctx, peer, "turn a peer into")
	}
	if peer.Labels[v1alpha1.LabelRole] != old.Labels[v1alpha1.LabelRole] {
		return finish, g.check(ctx, old, "change the role of")
	}
	spec := peer.Spec
	spec.Drain = old.Spec.Drain
	if !equality.Semantic.DeepEqual(spec, old.Spec) {
		return finish, g.check(ctx, old, "change more than spec.drain in the spec of")
	}
	return finish, nil
}

func (g roleGuard) beginStatusUpdate(ctx context.Context, _, old runtime.Object, _ *metav1.UpdateOptions) (registry.FinishFunc, error) {
	return finish, g.check(ctx, old.(*peering.PeerEndpoint), "write the status of")
}

func (g roleGuard) check(ctx context.Context, peer *peering.PeerEndpoint, action string) error {
	if !hasRole(peer) || g.isServer(ctx) {
		return nil
	}
	return apierrors.NewForbidden(resource, peer.Name,
		fmt.Errorf("only the server may %s a peer with the label %s", action, v1alpha1.LabelRole))
}
