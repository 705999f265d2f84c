package binding

import (
	"cmp"
	"sync/atomic"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

type group = membership.Group[*entry]

// entry is what this term knows of one binding.
type entry struct {
	key   cache.ObjectName
	ref   provider.Ref
	queue *providerQueue
	// connected is the provider's last answer about open connections, or nil.
	connected atomic.Pointer[connectedPeers]

	// These belong to the worker that is syncing the binding. plannedChange is when
	// the oldest change of members that is planned, but not yet applied, was seen.
	state         state
	plannedChange time.Time

	// Controller.mu guards the rest. binding is nil once the binding is gone.
	binding *v1alpha1.LBBinding
	// group has the members that the binding's spec selects, and appliedGroup those that
	// the applied spec does, if there is one. They differ until an edit of the selector is applied.
	group, appliedGroup *group
	tracker             drain.Tracker
	// history is nil before the first plan.
	history *plan.History
	// changedAt is when the oldest change of members that is in no plan yet was seen.
	changedAt time.Time
	// resync makes the next sync call Ensure, even during a backoff or with an unchanged plan.
	resync bool
	// outcome is nil until there is something to report.
	outcome *outcome
	// reportDelayed says that a report is waiting out countsDelay.
	reportDelayed bool
}

func (c *Controller) newEntry(key cache.ObjectName, binding *v1alpha1.LBBinding) *entry {
	q, ref := cmp.Or(c.queues[binding.Spec.Provider], c.queues[unconfigured]), plan.RefOf(c.config.ClusterName, key.Namespace, key.Name)
	_, reportsConnections := q.caller.Provider.Provider.(provider.ConnectionReporter)
	e := &entry{
		key: key, ref: ref, queue: q, state: newState(&q.env, ref, binding),
		tracker: drain.NewTracker(binding, ensureAttempted(binding), reportsConnections),
	}
	if binding.Status.AppliedSpec != nil {
		e.appliedGroup = c.switchGroup(e, nil, binding.Status.AppliedSpec)
	}
	c.entries[key] = e
	c.inNamespace.Add(key.Namespace, e)
	return e
}

func (c *Controller) forget(e *entry) {
	e.binding = nil
	c.catalog.Leave(e, e.group)
	c.catalog.Leave(e, e.appliedGroup)
	delete(c.entries, e.key)
	c.inNamespace.Remove(e.key.Namespace, e)
	c.conflicted.Delete(e)
	c.config.Metrics.moveBinding(e.outcome, nil)
	c.retryConflicts()
}

// retryConflicts is for when a binding may have given up a listener or a name.
// It covers every provider, because two of them may share a balancer host.
func (c *Controller) retryConflicts() {
	for e := range c.conflicted {
		e.resyncNow()
	}
}

func (e *entry) resyncNow() {
	e.resync = true
	e.queue.Add(e.key)
}

// switchGroup joins the group that spec selects, and only then leaves old, so that an unchanged group is not rebuilt.
func (c *Controller) switchGroup(e *entry, old *group, spec *v1alpha1.LBBindingSpec) *group {
	defer c.catalog.Leave(e, old)
	scope, selector := membership.SelectorOf(e.key.Namespace, spec)
	return c.catalog.Join(e, scope, selector)
}

// chooseBackends starts a plan from one of the entry's groups. It needs Controller.mu.
func (c *Controller) chooseBackends(e *entry, g *group, now time.Time) plan.Plan {
	s := c.catalog.Snapshot(g)
	if e.history == nil {
		counts := e.binding.Status.Backends
		e.history = new(plan.Recall(s, counts != nil && counts.Ready > 0, degradedSince(e.binding, v1alpha1.ReasonLivenessLost)))
	}
	return plan.Make(s, keepsBackends(e.binding), *e.history, now)
}

func keepsBackends(binding *v1alpha1.LBBinding) bool {
	return binding.Spec.OnLivenessLoss != v1alpha1.LivenessLossRemoveBackends
}

// KeepsLostPeer tells whether a binding still sends traffic to a lost peer, which must then
// not be deleted. It also says yes for one lease duration after the loss: the other peers
// of the same outage may take that long to expire, and only then does keeping begin.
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
			if keepsBackends(e.binding) && (now.Sub(m.Since) < m.Window+plan.TimeSlack || c.chooseBackends(e, g, now).History.Keeps(m)) {
				return true
			}
		}
	}
	return false
}
