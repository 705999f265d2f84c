package streams

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// The timers are checked at the next deadline, but within these bounds.
	minCheckPeriod = 5 * time.Millisecond
	maxCheckPeriod = 200 * time.Millisecond
	// maxSweepPeriod bounds the time between looks at every timer. It is below the shortest lease, so a
	// timer that starts meanwhile is seen before its deadline.
	maxSweepPeriod = 1500 * time.Millisecond
	// minStall is the shortest gap between two checks that shows that the replica was not working.
	minStall = 500 * time.Millisecond
	// maxExcusedDurations limits the time that stalls can add to one silence, in lease durations.
	maxExcusedDurations = 2
	// maxWatchStall is how long the timers wait for a confirmation although etcd answers.
	maxWatchStall = 15 * time.Second
)

// keys is the part of lease.StreamKeys that a timer uses.
type keys interface {
	Add(types.UID)
	Remove(types.UID)
}

// timer times one stream's lease. The peer has a key in etcd while it runs.
type timer struct {
	keys keys

	mu sync.Mutex
	// peer is empty unless the timer runs.
	peer              types.UID
	duration          time.Duration
	renewed, deadline time.Time
	// excused is how much time stalls have added since the last renewal.
	excused time.Duration
}

// start starts or restarts the timer, and tells whether it had to ask for a key.
func (t *timer) start(peer types.UID, duration time.Duration, now time.Time) (newKey bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if newKey = t.peer != peer; newKey {
		t.stopLocked()
		t.keys.Add(peer)
	}
	t.peer, t.duration = peer, duration
	t.renewLocked(now)
	return newKey
}

// renew returns false if the timer has stopped.
func (t *timer) renew(now time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.renewLocked(now)
	return t.peer != ""
}

func (t *timer) renewLocked(now time.Time) {
	t.renewed, t.deadline, t.excused = now, now.Add(t.duration), 0
}

// allowSkipping moves the deadline back by the time of so many renewals.
func (t *timer) allowSkipping(renewals uint8) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.deadline = t.deadline.Add(time.Duration(renewals) * t.duration / 3)
}

func (t *timer) running() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.peer != ""
}

func (t *timer) lastRenewal() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.renewed
}

// stoppedBefore tells whether the timer does not run, and any deadline that it had was before limit.
func (t *timer) stoppedBefore(limit time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.peer == "" && t.deadline.Before(limit)
}

func (t *timer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopLocked()
}

// stopIfBefore stops the timer if its last renewal was not after a given time.
func (t *timer) stopIfBefore(limit time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.renewed.After(limit) {
		t.stopLocked()
	}
}

func (t *timer) stopLocked() {
	if t.peer != "" {
		t.keys.Remove(t.peer)
		t.peer = ""
	}
}

// check stops the timer if its deadline was before due, and returns the deadline. If the
// replica has just stalled, renewals may be waiting to be read, or the client may be moving. So the
// timer first gets twice the stall's length from now, but at most two thirds of a lease duration,
// within which a live client tries again.
func (t *timer) check(due, now time.Time, stall time.Duration) (deadline time.Time, running bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.peer == "" {
		return t.deadline, false
	}
	grace := min(2*stall, t.duration*2/3, maxExcusedDurations*t.duration-t.excused)
	if added := now.Add(grace).Sub(t.deadline); grace > 0 && added > 0 {
		t.deadline = now.Add(grace)
		t.excused += min(added, grace)
	}
	if !t.deadline.After(due) {
		t.stopLocked()
	}
	return t.deadline, t.peer != ""
}

// runTimers stops the timers that run out, and closes the streams that stay silent after that.
// confirmKeys is the first half of a confirmation, which needs no watch.
func (h *Hub) runTimers(ctx context.Context, confirmKeys func(context.Context) (int64, error)) {
	for last, nextSweep := time.Now(), time.Now(); ; {
		select {
		case <-time.After(min(max(time.Until(nextSweep), minCheckPeriod), maxCheckPeriod)):
		case <-ctx.Done():
			return
		}
		// Waiting for a confirmation, as renewals do, turns any delay of theirs into a gap between checks.
		due := time.Now()
		if h.anyTimerRuns() && h.awaitConfirmation(ctx, confirmKeys) != nil {
			return
		}
		now := time.Now()
		stall := now.Sub(last)
		if stall < minStall {
			stall = 0
		}
		// A renewal only moves a deadline later, so most checks need not look at the timers.
		if last = now; stall > 0 || !due.Before(nextSweep) {
			nextSweep = h.sweep(due, now, stall)
		}
	}
}

// sweep checks every timer, and returns when to do so again.
func (h *Hub) sweep(due, now time.Time, stall time.Duration) (next time.Time) {
	next = now.Add(maxSweepPeriod)
	h.each(func(s *stream) {
		if deadline, running := s.timer.check(due, now, stall); !running {
			s.closeIfIdle(now)
		} else if deadline.Before(next) {
			next = deadline
		}
	})
	return next
}

// awaitConfirmation waits for as long as etcd is away. It gives up if only the watch is stuck, because
// the keys then stay in etcd, and would keep their peers alive for ever. It fails only if ctx ends.
func (h *Hub) awaitConfirmation(ctx context.Context, confirmKeys func(context.Context) (int64, error)) error {
	confirmed := h.confirmations.request()
	for keysConfirmedSince := time.Now(); time.Since(keysConfirmedSince) < maxWatchStall; {
		select {
		case <-confirmed:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(confirmTimeout):
		}
		// Clients go on opening and abandoning streams meanwhile, and those must not pile up.
		now := time.Now()
		h.each(func(s *stream) { s.closeIfIdle(now) })

		attempt, cancel := context.WithTimeout(ctx, confirmTimeout)
		if _, err := confirmKeys(attempt); err != nil {
			keysConfirmedSince = time.Now()
		}
		cancel()
	}
	return nil
}

func (h *Hub) anyTimerRuns() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, streams := range h.byPeer {
		for _, s := range streams {
			if s.timer.running() {
				return true
			}
		}
	}
	return false
}
