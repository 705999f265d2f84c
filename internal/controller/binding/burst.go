package binding

import "time"

const (
	// quietPerBinding makes the wait for a burst to end grow with what a round of
	// calls costs: next to nothing for a few bindings, 100 ms for a thousand.
	quietPerBinding = 100 * time.Microsecond
	maxQuiet        = 250 * time.Millisecond
	// patience is how many quiet periods a change waits at most.
	patience = 10
)

// burst spots changes to a group that follow each other closely. A lone change
// goes out at once; from the second on, its bindings wait for the last.
type burst struct {
	last  time.Time
	quiet time.Duration
	// running says that the last change was not the first.
	running bool
}

func (b *burst) note(now time.Time, bindings int) {
	b.quiet = min(time.Duration(bindings)*quietPerBinding, maxQuiet)
	b.running, b.last = now.Sub(b.last) < b.quiet, now
}

// holdsUntil returns when a binding whose oldest waiting change came at since may go on.
func (b *burst) holdsUntil(since time.Time) time.Time {
	if !b.running || since.IsZero() {
		return time.Time{}
	}
	end, limit := b.last.Add(b.quiet), since.Add(patience*b.quiet)
	if limit.Before(end) {
		return limit
	}
	return end
}

func (c *Controller) heldUntil(e *entry) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.inForce == nil {
		return time.Time{}
	}
	return e.inForce.burst.holdsUntil(e.changedAt)
}
