// Package drain decides when a draining peer is drained: once every balancer has stopped
// sending it new connections, and the open ones have ended or timed out. It has no
// lock, does no I/O and reads no clock.
package drain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// explainAfter is how long a drain lasts before its condition says what it waits
// for. Most drains end sooner, and so cost one write.
const explainAfter = 2 * time.Second

// servingMessage is the condition's message while a binding's balancer may still send the peer new connections.
const servingMessage = "Waiting for the binding %s to apply the drain."

// Drain is the drain of one version of a peer. It is immutable.
type Drain struct {
	peer      *v1alpha1.PeerEndpoint
	condition metav1.Condition
}

// Of returns nil unless the peer's Drained condition is False.
func Of(peer *v1alpha1.PeerEndpoint) *Drain {
	if condition := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionDrained); condition != nil && condition.Status == metav1.ConditionFalse {
		return &Drain{peer, *condition}
	}
	return nil
}

// Progress is how far one balancer is with one drain.
type Progress struct {
	// Serving means that the balancer may still send the peer new connections.
	Serving bool
	// From is when the balancer stopped that, and Until is when open connections time out.
	// Both are zero if it has none to the peer.
	From, Until time.Time
	// unsure means that the peer is not known to have been a backend of the balancer at all.
	unsure bool
}

// Over tells whether the drain need not wait for the balancer, whatever connections it has.
func (p Progress) Over(now time.Time) bool { return !p.Serving && !now.Before(p.Until) }

// WaitingFor says why the drain must wait for a binding's balancer, or returns "" if it need not. For one
// that has stopped serving the peer, it takes the peers that have open connections from connected.
func (d *Drain) WaitingFor(binding string, p Progress, connected func() ([]string, error)) string {
	if p.Serving {
		return fmt.Sprintf(servingMessage, binding)
	}
	until := p.Until.UTC().Format(time.RFC3339)
	switch peers, err := connected(); {
	case errors.Is(err, errors.ErrUnsupported) && !p.unsure:
		return fmt.Sprintf("Waiting until %s for the binding %s, whose provider does not report connections.", until, binding)
	case err != nil && !p.unsure || slices.Contains(peers, d.peer.Name):
		return fmt.Sprintf("Waiting until %s at the latest for connections through the binding %s to end.", until, binding)
	}
	return ""
}

// ReportedServing returns the binding that the condition's message names as still serving the peer, or "".
func (d *Drain) ReportedServing() (binding string) {
	_, _ = fmt.Sscanf(d.condition.Message, servingMessage, &binding)
	return binding
}

// Update returns the peer with the status to write, or nil if there is nothing to write. An empty
// waitingFor ends the drain. The peer's resourceVersion makes the write fail if the peer has changed.
func (d *Drain) Update(waitingFor string, now time.Time) *v1alpha1.PeerEndpoint {
	condition := d.condition
	if waitingFor == "" {
		condition.Status, condition.Reason = metav1.ConditionTrue, v1alpha1.ReasonDrained
	} else if waitingFor == condition.Message || now.Sub(condition.LastTransitionTime.Time) < explainAfter {
		return nil
	}
	condition.Message = waitingFor
	peer := d.peer.DeepCopy()
	meta.SetStatusCondition(&peer.Status.Conditions, condition)
	return peer
}

// Tracker knows which peers one balancer may be sending to or connected to, which
// can be more than its binding selects.
type Tracker struct {
	binding cache.ObjectName
	// index is nil unless the tracker is in one.
	index *Index

	// serving has the peers to which the balancer may send new connections. It is sorted as a plan's
	// backends are, so that the two can be compared in one pass.
	serving []string
	// stoppedAt has, for other peers, when the balancer stopped sending them new connections.
	stoppedAt map[string]time.Time
	// lastSent is the last slice passed to Sending, so that the same one is not walked again.
	lastSent []provider.Backend
	// timeout is the drain timeout of the applied plan, or minimum if that is longer.
	timeout time.Duration
	// minimum is how long clients may go on finding a peer that the balancer has taken out.
	minimum time.Duration

	// inherited means that the balancer had backends before this term, so serving and stoppedAt are incomplete.
	inherited bool
	// spec is the one that the balancer last had, as far as is known, and selector is its selector.
	spec     *v1alpha1.LBBindingSpec
	selector labels.Selector
	// storedDraining is how many backends the last leader reported as draining. If this term's
	// first plan has no more, that leader had applied their drains, and resumed is set.
	storedDraining int32
	resumed        bool
	// attempted means that a first attempt to apply a plan is over, whether it worked or not.
	attempted bool
	// firstApplied is when the balancer first took its backends from a plan of this term.
	firstApplied time.Time
}

// NewTracker starts from a binding's status. Set inherited if an earlier leader may have programmed the balancer.
func NewTracker(binding *v1alpha1.LBBinding, inherited, reportsConnections bool) Tracker {
	t, status := Tracker{binding: cache.MetaObjectToName(binding), stoppedAt: map[string]time.Time{}, inherited: inherited}, &binding.Status
	// The last leader may have applied the binding's spec, and been lost before it wrote status.
	t.setSpec(cmp.Or(status.AppliedSpec, &binding.Spec))
	// A provider that reports connections needs no resumed timeout: it cuts them by its own clock, and then reports none.
	if status.Backends != nil && !reportsConnections {
		t.storedDraining = status.Backends.Draining
	}
	return t
}

// SetMinimum makes every drain last at least this long from when the balancer took the peer out,
// whatever the binding's drain timeout. It is for a provider whose answers clients cache. Call it before Applied.
func (t *Tracker) SetMinimum(minimum time.Duration) { t.minimum = minimum }

func (t *Tracker) setSpec(spec *v1alpha1.LBBindingSpec) {
	if spec != t.spec {
		t.spec = spec
		_, t.selector = membership.SelectorOf("", spec)
	}
}

// Sending notes that the provider is about to be given a plan's backends. Call it under the
// lock under which the plan was made. Otherwise a peer could start to drain, and be reported
// drained, while a plan in which it is Ready is on its way to the provider.
func (t *Tracker) Sending(backends []provider.Backend) {
	if len(backends) == 0 || backends[0].Node || len(backends) == len(t.lastSent) && &backends[0] == &t.lastSent[0] {
		return
	}
	t.lastSent = backends
	before := t.serving
	t.serving = make([]string, 0, len(backends))
	for i := range backends {
		if backends[i].State != provider.BackendReady {
			continue
		}
		name := backends[i].Name
		for len(before) > 0 && before[0] < name {
			t.serving, before = append(t.serving, before[0]), before[1:]
		}
		if len(before) > 0 && before[0] == name {
			before = before[1:]
		} else {
			delete(t.stoppedAt, name)
			t.indexPeer(name)
		}
		t.serving = append(t.serving, name)
	}
	t.serving = append(t.serving, before...)
}

// Applied notes that the provider has accepted a plan, and returns the peers that it stopped sending to.
func (t *Tracker) Applied(p *plan.Applied, now time.Time) (stopped []string) {
	t.setSpec(p.Source)
	t.attempted, t.timeout = true, max(p.Spec.DrainTimeout(), t.minimum)
	t.inherited = t.inherited || p.Adopted
	t.indexInherited()
	if p.Adopted {
		return nil
	}
	if t.firstApplied.IsZero() {
		t.firstApplied = now
		t.resumed = t.storedDraining > 0 && p.Counts().Draining <= t.storedDraining
	}
	for name, since := range t.stoppedAt {
		if now.Sub(since) > t.timeout {
			delete(t.stoppedAt, name)
			t.unindexPeer(name)
		}
	}
	rest := p.Backends
	t.serving = slices.DeleteFunc(t.serving, func(name string) bool {
		for len(rest) > 0 && rest[0].Name < name {
			rest = rest[1:]
		}
		if len(rest) > 0 && rest[0].Name == name && rest[0].State == provider.BackendReady {
			rest = rest[1:]
			return false
		}
		t.stoppedAt[name], t.lastSent = now, nil
		stopped = append(stopped, name)
		return true
	})
	return stopped
}

// CannotApply notes that no plan may be applied for a long time. From then on an inherited
// balancer delays only the drains of the peers that its binding selects.
func (t *Tracker) CannotApply() { t.attempted = true }

// NoBalancer notes that the balancer does not exist or is no longer ours, so that it delays no drain.
func (t *Tracker) NoBalancer() {
	t.unindexAll()
	*t = Tracker{binding: t.binding, index: t.index, minimum: t.minimum, stoppedAt: map[string]time.Time{}, attempted: true}
}

// ProgressOf returns how far the balancer is with a drain.
func (t *Tracker) ProgressOf(d *Drain) Progress {
	_, serving := slices.BinarySearch(t.serving, d.peer.Name)
	since, stopped := t.stoppedAt[d.peer.Name]
	switch {
	case serving:
		return Progress{Serving: true}
	case stopped:
		return Progress{From: since, Until: since.Add(t.timeout)}
	case !t.inherited || t.spec.NodeSelector != nil && len(t.serving)+len(t.stoppedAt) == 0:
		return Progress{}
	}
	// The balancer may have been sending to the peer before this term.
	selected := t.spec.NodeSelector == nil && t.selector.Matches(labels.Set(d.peer.Labels))
	if t.firstApplied.IsZero() {
		return Progress{Serving: selected || !t.attempted}
	}
	// Nothing records when the last leader took the peer out, or whether an unselected one was ever in.
	// It may have been a moment ago, so the minimum always counts from this term.
	earliest := t.firstApplied.Add(t.minimum)
	if t.minimum > 0 && !selected {
		return Progress{From: t.firstApplied, Until: earliest}
	}
	// If the last leader applied the drain, count from its start, so that a change of
	// leader does not restart the timeout.
	start := d.condition.LastTransitionTime.Add(plan.TimeSlack)
	if !t.resumed || t.firstApplied.Before(start) {
		start = t.firstApplied
	}
	until := start.Add(t.timeout)
	if t.minimum > 0 && until.Before(earliest) {
		until = earliest
	}
	return Progress{From: t.firstApplied, Until: until, unsure: !selected}
}
