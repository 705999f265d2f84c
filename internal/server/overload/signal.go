// Package overload keeps a replica working when more is asked of it than it can do.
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
type Signal struct {
	lastRaised atomic.Pointer[time.Time]
}

// Raise reports that a peer is being kept waiting. Repeat it at least every 100 ms while that lasts.
// A caller that is refused for taking more than its own share does not count.
func (s *Signal) Raise() { s.lastRaised.Store(new(time.Now())) }

// Raised reports whether the replica is overloaded now.
func (s *Signal) Raised() bool {
	last := s.lastRaised.Load()
	return last != nil && time.Since(*last) < signalLinger
}
