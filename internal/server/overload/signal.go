// Package overload keeps a replica working when more is asked of it than it can do.
//
// Work is served in this order: renewals, the changes of live peers, returning and new peers, and
// last the handshakes that would bring more of those. Shares keeps one peer from taking it all.
package overload

import (
	"sync/atomic"
	"time"
)

const (
	// signalLinger bridges the gaps between the signs of one overload.
	signalLinger = 250 * time.Millisecond
	// longWait is the wait from which a queue counts as overload, and not as a burst.
	longWait = 300 * time.Millisecond
	// lastingAfter is when the leader has begun to hold the expiries of all leases that may skip renewals.
	lastingAfter = 2 * time.Second
	// timePerHandshake is about what two cores take to bring a peer back.
	timePerHandshake = time.Millisecond
)

// Signal tells whether this replica is keeping peers waiting for lack of capacity. While it is, their
// silence may be its fault, so the leader holds expiries. The zero value is ready for use.
type Signal struct {
	flag lingeringFlag
	// since is when the last overload began.
	since atomic.Pointer[time.Time]
	// handshakes is how many connections wait for theirs.
	handshakes atomic.Int64
}

// Raise reports that a peer is being kept waiting. Repeat it at least every 100 ms while that lasts.
// A caller that is refused for taking more than its own share does not count.
func (s *Signal) Raise() {
	if !s.Raised() {
		s.since.Store(new(time.Now()))
	}
	overloadedSeconds.Add(s.flag.set().Seconds())
}

// Raised reports whether the replica is overloaded now.
func (s *Signal) Raised() bool { return s.flag.isSet() }

// Remaining estimates how long the overload will last. It is 0 unless one has lasted for a while.
func (s *Signal) Remaining() time.Duration {
	if !s.Raised() || time.Since(*s.since.Load()) < lastingAfter {
		return 0
	}
	return max(time.Duration(s.handshakes.Load())*timePerHandshake, signalLinger)
}

// lingeringFlag clears itself after signalLinger.
type lingeringFlag struct{ lastSet atomic.Pointer[time.Time] }

// set returns the time that this call has added to the flag's life.
func (f *lingeringFlag) set() time.Duration {
	now := time.Now()
	if last := f.lastSet.Swap(&now); last != nil {
		return min(max(now.Sub(*last), 0), signalLinger)
	}
	return signalLinger
}

func (f *lingeringFlag) isSet() bool {
	last := f.lastSet.Load()
	return last != nil && time.Since(*last) < signalLinger
}
