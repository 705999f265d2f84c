//go:build e2e

package fault

import (
	"context"
	"fmt"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// hasReason returns a peer's Ready condition, and an error unless it has that reason.
func hasReason(ctx context.Context, replica *framework.Server, name, reason string) (*metav1.Condition, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	peer, err := replica.Direct.Peering.PeerEndpoints(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady)
	if ready == nil || ready.Reason != reason {
		return nil, fmt.Errorf("%s has the conditions %+v", name, peer.Status.Conditions)
	}
	return ready, nil
}

// awaitReady waits until a peer is Ready, and returns when it became so.
func awaitReady(t *testing.T, replica *framework.Server, name string) time.Time {
	t.Helper()
	var ready *metav1.Condition
	framework.Eventually(t, name+" to be Ready", func() (err error) {
		ready, err = hasReason(t.Context(), replica, name, v1alpha1.ReasonReady)
		return err
	})
	return ready.LastTransitionTime.Time
}

// deletePeer retries, since the replica may still be recovering from a fault.
func deletePeer(t *testing.T, replica *framework.Server, name string) {
	t.Helper()
	framework.Eventually(t, "the deletion of "+name, func() error {
		err := replica.Direct.Peering.PeerEndpoints(namespace).Delete(t.Context(), name, metav1.DeleteOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return err
	})
}

// watchStaysReady returns a check that the peers have been Ready ever since this call. It compares their
// lastTransitionTime, so it cannot miss a short expiry.
func watchStaysReady(t *testing.T, replica *framework.Server, names ...string) (check func()) {
	t.Helper()
	since := map[string]time.Time{}
	for _, name := range names {
		since[name] = awaitReady(t, replica, name)
	}
	return func() {
		t.Helper()
		for _, name := range names {
			if again := awaitReady(t, replica, name); !again.Equal(since[name]) {
				t.Errorf("%s lived throughout, but was not Ready for a time before %s", name, again.Format(time.Stamp))
			}
		}
	}
}
