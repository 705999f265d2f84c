package binding

import (
	"slices"
	"time"

	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// chooseBackends starts a plan for a spec, from the group that it selects. It needs Controller.mu.
func (c *Controller) chooseBackends(e *entry, g *group, spec *v1alpha1.LBBindingSpec, now time.Time) plan.Plan {
	return plan.Make(c.catalog.Snapshot(g), plan.PolicyFor(spec, &e.binding.Spec), c.historyOf(e, g), now)
}

// historyOf returns a binding's history, which at first is recalled from its status. It needs Controller.mu.
func (c *Controller) historyOf(e *entry, g *group) plan.History {
	if e.history == nil {
		e.history = new(plan.Recall(c.catalog.Snapshot(g), hadReadyPeers(&e.binding.Status), degradedSince(e.binding, v1alpha1.ReasonLivenessLost)))
	}
	return *e.history
}

// hadReadyPeers tells whether the last leader's plan had a Ready backend, whatever the health check said of it.
func hadReadyPeers(status *v1alpha1.LBBindingStatus) bool {
	counts := ptr.Deref(status.Backends, v1alpha1.BackendCounts{})
	return counts.Ready+counts.Failing > 0 || conditionOf(status, v1alpha1.ConditionReady).Reason == v1alpha1.ReasonChecksPending
}

// KeepsLostPeer tells whether a binding may still send traffic to a lost peer, which must then not be deleted.
func (c *Controller) KeepsLostPeer(peer *v1alpha1.PeerEndpoint) bool {
	if !c.started.Load() {
		return true
	}
	m := membership.ForPeer(peer)
	if !m.Keepable {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for _, g := range c.catalog.GroupsOf(peer.Namespace, m) {
		for e := range g.Users {
			if c.keeps(e, g, m, now) {
				return true
			}
		}
	}
	return false
}

func (c *Controller) keeps(e *entry, g *group, m *membership.Member, now time.Time) bool {
	spec := &e.binding.Spec
	if g == e.appliedGroup {
		spec = e.appliedSpec
	}
	policy := plan.PolicyFor(spec, &e.binding.Spec)
	switch policy {
	case v1alpha1.LivenessLossRemoveBackends:
		return false
	case v1alpha1.LivenessLossTrustHealthCheck:
		return !e.outcome.rejects(m.Backend.Name)
	}
	// The other peers of the same outage may take a lease duration to expire, and only then does keeping begin.
	if now.Sub(m.Since) < m.Window+plan.TimeSlack {
		return true
	}
	// Each deletion outdates the snapshot, so a mass expiry must not build one for each peer that may go.
	history := c.historyOf(e, g)
	return history.MayKeepNext(m, g.Heard()) && history.Next(c.catalog.Snapshot(g), policy, now).Keeps(m)
}

// rejects tells whether the balancer is known to have no use for a backend: it is skipped, or fails the health check.
func (o *outcome) rejects(name string) bool {
	return o != nil && (o.verdicts != nil && o.verdicts.Backends[name].Fails() ||
		o.applied != nil && slices.ContainsFunc(o.applied.Skipped(), func(b v1alpha1.SkippedBackend) bool { return b.Name == name }))
}
