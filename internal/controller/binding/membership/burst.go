package membership

import "time"

const (
	// quietPerBinding makes the wait for a burst to end grow with what a round of
	// calls costs: next to nothing for a few bindings, 100 ms for a thousand.
	quietPerBinding = 100 * time.Microsecond
	maxQuiet        = 250 * time.Millisecond
	// maxQuietPeriods bounds the wait of a change during a burst that does not end.
	maxQuietPeriods = 10
)

// Burst debounces the changes to a group. A lone change goes out at once. From the
// second change in quick succession, bindings wait until the group has been quiet for a while.
type Burst struct {
	last  time.Time
	quiet time.Duration
	// running says that the last change came within the quiet period of the one before.
	running bool
}

func (b *Burst) note(now time.Time, bindings int) {
	b.quiet = min(time.Duration(bindings)*quietPerBinding, maxQuiet)
	b.running, b.last = now.Sub(b.last) < b.quiet, now
}

// WaitUntil returns when a binding may apply its changes, the oldest of which came at since.
func (b *Burst) WaitUntil(since time.Time) time.Time {
	if !b.running || since.IsZero() {
		return time.Time{}
	}
	return since.Add(min(b.last.Add(b.quiet).Sub(since), maxQuietPeriods*b.quiet))
}
