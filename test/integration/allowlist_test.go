package integration

import (
	"fmt"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestAReplicaRegistersOutsideTheAllowList(t *testing.T) {
	t.Parallel()
	s := newServer(t, func(o *options.Options) { o.AllowedPeerCIDRs = []string{"192.0.2.0/24"} }).newNamespace(t)
	s.name = "peer-system"
	var replica *v1alpha1.PeerEndpoint
	eventually(t, func() error {
		list, err := s.peers().List(t.Context(), metav1.ListOptions{})
		must(t, err)
		if len(list.Items) != 1 || !meta.IsStatusConditionTrue(list.Items[0].Status.Conditions, v1alpha1.ConditionReady) {
			return fmt.Errorf("the replicas are %+v", list.Items)
		}
		replica = &list.Items[0]
		return nil
	})

	// Only the server itself is exempt from the allow list.
	peer := newPeer("a")
	_, err := s.peers().Create(t.Context(), peer, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsInvalid, "--allowed-peer-cidrs")
	peer.Labels = replica.Labels
	_, err = s.peers().Create(t.Context(), peer, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsForbidden, "only the server")
	replica.Spec.Addresses = []string{"127.0.0.2"}
	_, err = s.peers().Update(t.Context(), replica, metav1.UpdateOptions{})
	wantError(t, err, apierrors.IsForbidden, "only the server")
}
