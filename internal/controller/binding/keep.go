package binding

import (
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// degradedSince returns when a binding became Degraded for the reason, or zero.
// That condition is how one leader tells the next of a state that must outlast it.
func degradedSince(binding *v1alpha1.LBBinding, reason string) time.Time {
	if condition := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded); condition != nil && condition.Reason == reason {
		return condition.LastTransitionTime.Time
	}
	return time.Time{}
}

// plan plans for one of the entry's groups. The caller holds the lock.
func (c *Controller) plan(e *entry, g *group, now time.Time) plan {
	s := c.catalog.snapshot(g)
	if e.history == nil {
		counts := e.binding.Status.Backends
		recalled := recallHistory(s, counts != nil && counts.Ready > 0, degradedSince(e.binding, v1alpha1.ReasonLivenessLost))
		e.history = &recalled
	}
	return makePlan(s, keepsBackends(e.binding), *e.history, now)
}

func keepsBackends(binding *v1alpha1.LBBinding) bool {
	return binding.Spec.OnLivenessLoss != v1alpha1.LivenessLossRemoveBackends
}

// KeepsLostPeer tells whether a binding keeps a lost peer, or may be about to: the peers
// of one outage expire over as much as a lease duration.
func (c *Controller) KeepsLostPeer(peer *v1alpha1.PeerEndpoint) bool {
	if !c.started.Load() {
		return true
	}
	m := peerMember(peer)
	if m.signal != lost || !m.keepable {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for _, g := range c.catalog.groupsOf(peer.Namespace, m) {
		for e := range g.users {
			if keepsBackends(e.binding) && (now.Sub(m.since) < m.window+timeSlack || m.kept(c.plan(e, g, now).history.keepFrom)) {
				return true
			}
		}
	}
	return false
}
