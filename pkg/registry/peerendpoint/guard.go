package peerendpoint

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic/registry"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/internal/restbase"
)

// roleGuard lets only the server create or change peers that have the role label. Others may still
// drain them and edit their other metadata. The server sends requests and credentials to the
// addresses of such peers, so RBAC on their namespace is not protection enough.
type roleGuard struct {
	isServer func(context.Context) bool
}

func hasRole(peer *peering.PeerEndpoint) bool {
	_, ok := peer.Labels[v1alpha1.LabelRole]
	return ok
}

func (g roleGuard) beginCreate(ctx context.Context, obj runtime.Object, _ *metav1.CreateOptions) (registry.FinishFunc, error) {
	return restbase.NoFinish, g.check(ctx, obj.(*peering.PeerEndpoint), "create")
}

func (g roleGuard) beginUpdate(ctx context.Context, obj, oldObj runtime.Object, _ *metav1.UpdateOptions) (registry.FinishFunc, error) {
	peer, old := obj.(*peering.PeerEndpoint), oldObj.(*peering.PeerEndpoint)
	if !hasRole(old) {
		return restbase.NoFinish, g.check(ctx, peer, "turn a peer into")
	}
	if peer.Labels[v1alpha1.LabelRole] != old.Labels[v1alpha1.LabelRole] {
		return restbase.NoFinish, g.check(ctx, old, "change the role of")
	}
	if peer.Annotations[apilevel.Annotation] != old.Annotations[apilevel.Annotation] {
		return restbase.NoFinish, g.check(ctx, old, "change the annotation "+apilevel.Annotation+" of")
	}
	spec := peer.Spec
	spec.Drain = old.Spec.Drain
	if !equality.Semantic.DeepEqual(spec, old.Spec) {
		return restbase.NoFinish, g.check(ctx, old, "change more than spec.drain in the spec of")
	}
	return restbase.NoFinish, nil
}

func (g roleGuard) beginStatusUpdate(ctx context.Context, _, old runtime.Object, _ *metav1.UpdateOptions) (registry.FinishFunc, error) {
	return restbase.NoFinish, g.check(ctx, old.(*peering.PeerEndpoint), "write the status of")
}

func (g roleGuard) check(ctx context.Context, peer *peering.PeerEndpoint, action string) error {
	if !hasRole(peer) || g.isServer(ctx) {
		return nil
	}
	return apierrors.NewForbidden(resource, peer.Name,
		fmt.Errorf("only the server may %s a peer with the label %s", action, v1alpha1.LabelRole))
}
