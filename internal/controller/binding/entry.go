package binding

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// entry is what this term knows of one binding.
type entry struct {
	key  cache.ObjectName
	ref  provider.Ref
	lane *lane

	// work belongs to the worker that has the key. The controller's lock guards the rest.
	work work

	// binding is nil once it is gone.
	binding *v1alpha1.LBBinding
	// applied is the last spec that the provider took. It runs ahead of status.
	applied *v1alpha1.LBBindingSpec
	// wanted and inForce are the groups of the binding's spec and of applied.
	wanted, inForce *group
	// history is nil before the first plan.
	history *history
	holds   holds
	// outcome is nil until there is something to report.
	outcome *outcome
	// reportDue says that a report has been put off, to gather further changes.
	reportDue bool
	// urgent asks for a resync, whatever the backoff.
	urgent bool
	// changedAt is when the oldest change that is not yet applied was seen.
	changedAt time.Time
}

func (c *Controller) newEntry(key cache.ObjectName, binding *v1alpha1.LBBinding) *entry {
	e := &entry{
		key:     key,
		ref:     refOf(c.config.ClusterName, key.Namespace, key.Name),
		lane:    cmp.Or(c.lanes[binding.Spec.Provider], c.unknown),
		binding: binding,
		applied: binding.Status.AppliedSpec,
	}
	e.holds.inherited = e.applied != nil
	// A provider that reports connections needs no stored time: it ends them by its own clock.
	if counts := binding.Status.Backends; counts != nil && e.lane.connectionReporter() == nil {
		e.holds.knownDraining = counts.Draining
	}
	e.work.adoption = adoptionOf(binding)
	c.entries[key] = e
	c.inNamespace.add(key.Namespace, e)
	return e
}

func (c *Controller) forget(e *entry) {
	e.binding, e.applied = nil, nil
	c.regroup(e)
	delete(c.entries, e.key)
	c.inNamespace.remove(e.key.Namespace, e)
	c.conflicted.remove(e.lane, e)
	c.config.Metrics.moveBinding(e.outcome, nil)
	c.retryConflicts(e.lane)
}

// retryConflicts is for when a binding may have let go of a listener or a name.
func (c *Controller) retryConflicts(l *lane) {
	for e := range c.conflicted[l] {
		e.urge()
	}
}

func (e *entry) urge() {
	e.urgent = true
	e.lane.queue.Add(e.key)
}

// regroup makes the entry a user of just the groups that its two specs select.
func (c *Controller) regroup(e *entry) {
	before := [2]*group{e.wanted, e.inForce}
	e.wanted, e.inForce = nil, nil
	if e.binding != nil {
		e.wanted = c.joinGroup(e, &e.binding.Spec)
	}
	if e.applied != nil {
		e.inForce = c.joinGroup(e, e.applied)
	}
	for _, g := range before {
		if g != nil && g != e.wanted && g != e.inForce {
			c.catalog.leave(e, g)
		}
	}
}

func (c *Controller) joinGroup(e *entry, spec *v1alpha1.LBBindingSpec) *group {
	scope, given := e.key.Namespace, spec.PeerSelector
	if spec.NodeSelector != nil {
		scope, given = nodeScope, spec.NodeSelector
	}
	selector, err := metav1.LabelSelectorAsSelector(given)
	if err != nil || given == nil {
		// Validation rules this out. Nothing prints like Everything, so it gets a scope of its own.
		scope, selector = "/", labels.Nothing()
	}
	return c.catalog.join(e, scope, selector)
}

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

// Spares tells whether a binding keeps a lost peer, or may be about to: the peers
// of one outage expire over as much as a lease duration.
func (c *Controller) Spares(peer *v1alpha1.PeerEndpoint) bool {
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
