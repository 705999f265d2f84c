package binding

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// worldWithDrain has no faults, and one draining peer, a, which the spec of newBinding selects.
func worldWithDrain(t *testing.T) *world {
	w := newWorld(t, 0)
	w.faulty = false
	peer := &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "a", Labels: map[string]string{"app": "0"}}}
	for _, kind := range []string{v1alpha1.ConditionReady, v1alpha1.ConditionDrained} {
		meta.SetStatusCondition(&peer.Status.Conditions, metav1.Condition{Type: kind, Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonDraining})
	}
	store(w, peersResource, w.peers, peer)
	return w
}

// leadFor runs one term.
func leadFor(w *world, p provider.Provider, term time.Duration) {
	_, stop := lead(w, &providerconfig.Provider{Provider: p})
	time.Sleep(term)
	stop()
}

func checkDrainWaitsFor(w *world, binding string) {
	w.t.Helper()
	got := meta.FindStatusCondition(w.peers["a"].Status.Conditions, v1alpha1.ConditionDrained)
	if got.Status != metav1.ConditionFalse || got.Message != "Waiting for the binding "+binding+" to apply the drain." {
		w.t.Errorf("the drain should wait for %s, but its condition is %+v", binding, got)
	}
}

func TestANewLeaderDoesNotRewriteTheMessageOfABlockedDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := worldWithDrain(t)
		// web1 has an adopted balancer, which blocks the drain. A new leader also waits for web0, but only until its first call.
		store(w, bindingsResource, w.bindings, newBinding("web0"))
		adopted := newBinding("web1")
		adopted.Status.AppliedSpec = &adopted.Spec
		meta.SetStatusCondition(&adopted.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionDegraded, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonAdopted})
		store(w, bindingsResource, w.bindings, adopted)
		leadFor(w, w, time.Minute)
		checkDrainWaitsFor(w, "web1")

		w.changes = nil
		leadFor(w, w, time.Minute)
		if len(w.changes) > 0 {
			t.Errorf("nothing changed, and yet: %q", w.changes)
		}
	})
}

// unreachable is a provider whose every Ensure fails.
type unreachable struct{ provider.Provider }

func (unreachable) Ensure(context.Context, provider.Request) (provider.Status, error) {
	return provider.Status{}, errAway
}

func TestADrainWaitsForABalancerThatTheLastLeaderNeverReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := worldWithDrain(t)
		// The last leader recorded ownership and called Ensure, but was lost before it wrote status.appliedSpec.
		binding := newBinding("web")
		binding.Status.Backends = &v1alpha1.BackendCounts{}
		store(w, bindingsResource, w.bindings, binding)
		leadFor(w, unreachable{w}, time.Minute)
		checkDrainWaitsFor(w, "web")

		leadFor(w, w, time.Minute)
		checkConverged(w)
	})
}
