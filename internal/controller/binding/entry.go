package binding

import (
	"cmp"
	"sync/atomic"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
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

	// verdicts belongs to the worker that is asking for the balancer's verdicts.
	verdicts verdict.Tracker

	// Controller.mu guards the rest. binding is nil once the binding is gone.
	binding *v1alpha1.LBBinding
	// group has the members that the binding's spec selects, and appliedGroup those that
	// the applied spec does, if there is one. They differ until an edit of the selector is applied.
	group, appliedGroup *group
	appliedSpec         *v1alpha1.LBBindingSpec
	// sent has the backends of the newest plan, which may not be applied yet.
	sent    []provider.Backend
	tracker drain.Tracker
	// history is nil before the first plan.
	history *plan.History
	// changedAt is when the oldest change of members that is in no plan yet was seen.
	changedAt time.Time
	// resync makes the next sync call Ensure, even during a backoff or with an unchanged plan.
	resync bool
	// recheck makes the next sync apply the allow list and the pool again, even to a spec that was accepted or refused just now.
	recheck bool
	// latest is the outcome of the last sync, and outcome is the one for status, which may lag
	// while the provider is asked for verdicts. Each is nil until there is one.
	latest, outcome *outcome
	// reportDelayed says that a report is waiting out countsDelay.
	reportDelayed bool
}

func (c *Controller) newEntry(key cache.ObjectName, binding *v1alpha1.LBBinding) *entry {
	q, ref := cmp.Or(c.queues[binding.Spec.Provider], c.queues[unconfigured]), plan.RefOf(c.config.ClusterName, key.Namespace, key.Name)
	_, reportsConnections := q.caller.Provider.Provider.(provider.ConnectionReporter)
	e := &entry{
		key: key, ref: ref, queue: q, state: newState(q.env, ref, binding),
		tracker:  drain.NewTracker(binding, ensureAttempted(binding), reportsConnections),
		verdicts: verdict.NewTracker(&binding.Status), appliedSpec: binding.Status.AppliedSpec,
	}
	e.tracker.SetMinimum(q.caller.Provider.MinDrain)
	if binding.Status.AppliedSpec != nil {
		e.appliedGroup = c.switchGroup(e, nil, binding.Status.AppliedSpec)
	}
	q.claims[e.owner()] = pool.Claim{Has: convert.Addresses(binding.Status.Addresses)}
	c.entries[key] = e
	c.inNamespace.Add(key.Namespace, e)
	c.trackers.Add(&e.tracker)
	return e
}

func (c *Controller) forget(e *entry) {
	e.binding = nil
	c.catalog.Leave(e, e.group)
	c.catalog.Leave(e, e.appliedGroup)
	delete(c.entries, e.key)
	c.inNamespace.Remove(e.key.Namespace, e)
	c.trackers.Remove(&e.tracker)
	c.conflicted.Delete(e)
	e.queue.waiting.Delete(e)
	c.setClaim(e, nil)
	c.config.Metrics.moveBinding(e.outcome, nil)
	c.config.Metrics.forgetBackends(e.key)
	c.retryConflicts()
}

// entryOf returns the binding that owns one of a provider's balancers, or nil.
func (c *Controller) entryOf(q *providerQueue, ref provider.Ref) *entry {
	if e := c.entries[cache.NewObjectName(ref.Namespace, ref.Name)]; e != nil && e.queue == q && e.ref.ID == ref.ID {
		return e
	}
	return nil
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

func (e *entry) recheckNow() {
	e.recheck = true
	e.queue.Add(e.key)
}

// switchGroup joins the group that spec selects, and only then leaves old, so that an unchanged group is not rebuilt.
func (c *Controller) switchGroup(e *entry, old *group, spec *v1alpha1.LBBindingSpec) *group {
	defer c.catalog.Leave(e, old)
	scope, selector := membership.SelectorOf(e.key.Namespace, spec)
	return c.catalog.Join(e, scope, selector)
}
