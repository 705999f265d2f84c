package hostlb

import (
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// sweepBudget is how long one tick may spend on the round of sweeps, so that no change waits long behind it.
const sweepBudget = 10 * time.Millisecond

// Drain is a server that gets no new connections, and may still have open ones.
type Drain struct {
	Server
	// Overdue is true once the drain's deadline has come.
	Overdue bool
}

// Deadline returns the earliest deadline of the balancer's drains, or zero if it has none.
func (b *Balancer) Deadline() time.Time {
	var first time.Time
	for i := range b.Servers {
		if since := b.Servers[i].DrainingSince; !since.IsZero() && (first.IsZero() || since.Before(first)) {
			first = since
		}
	}
	if first.IsZero() {
		return first
	}
	return first.Add(b.Spec.DrainTimeout())
}

// sweep visits each balancer whose deadline has come, and then goes on with the round over all of them.
func (e *Engine[B]) sweep() error {
	now := time.Now()
	for id, deadline := range e.state.deadlines {
		if now.Before(deadline) {
			e.state.WakeAt(deadline)
		} else if err := e.endDrains(e.state.all[id], now); err != nil {
			return err
		}
	}
	for len(e.unswept) > 0 && time.Since(now) < sweepBudget {
		b, exists := e.state.all[e.unswept[0]]
		if e.unswept = e.unswept[1:]; !exists {
			continue
		}
		if err := e.endDrains(b, now); err != nil {
			return err
		}
	}
	return nil
}

// endDrains has the driver cut what is overdue, and forgets the drains that are over.
// The result is not saved, since to end a drain again after a restart does no harm.
func (e *Engine[B]) endDrains(snapshot B, now time.Time) error {
	b := *snapshot.Base()
	var drains []Drain
	for i := range b.Servers {
		s := &b.Servers[i]
		if s.DrainingSince.IsZero() {
			continue
		}
		deadline := s.DrainingSince.Add(b.Spec.DrainTimeout())
		drains = append(drains, Drain{Server: *s, Overdue: !now.Before(deadline)})
		if now.Before(deadline) {
			// State.deadlines has only the balancer's earliest, which may be overdue.
			e.state.WakeAt(deadline)
		}
	}
	drained, err := e.driver.Sweep(snapshot, drains)
	if err != nil {
		return fmt.Errorf("binding %s/%s: %w", b.Namespace, b.Name, err)
	}
	if len(drained) == 0 {
		return nil
	}
	over := sets.New(drained...)
	b.Servers = slices.DeleteFunc(slices.Clone(b.Servers), func(s Server) bool { return s.State == Unlisted && over.Has(s) })
	for i := range b.Servers {
		if s := &b.Servers[i]; !s.DrainingSince.IsZero() && over.Has(*s) {
			s.DrainingSince = time.Time{}
		}
	}
	return e.state.Build(b)
}
