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
)

// Signal tells whether this replica is keeping peers waiting for lack of capacity. While it is, their
// silence may be its fault, so the leader holds expiries. The zero value is ready for use.
type Signal struct{ flag lingeringFlag }

// Raise reports that a peer is being kept waiting. Repeat it at least every 100 ms while that lasts.
// A caller that is refused for taking more than its own share does not count.
func (s *Signal) Raise() { overloadedSeconds.Add(s.flag.set().Seconds()) }

// Raised reports whether the replica is overloaded now.
func (s *Signal) Raised() bool { return s.flag.isSet() }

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
