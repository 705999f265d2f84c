//go:build e2e

package fleet

import (
	"sync"
	"sync/atomic"
	"time"
)

// Status is what the peers themselves have seen.
type Status struct {
	Peers int
	// Dialed counts the peers that tried to connect, and Dials their attempts.
	Dialed, Dials int
	// All covers every acknowledgement, and Streams only those on streams.
	All, Streams Renewals
}

// Renewals sums up the server's acknowledgements.
type Renewals struct {
	Count int
	// Peers counts those with an acknowledgement in the last lease duration. Each of them has
	// had one in every lease duration since Since.
	Peers int
	Since time.Time
}

// Observer records one peer's dials and acknowledgements.
type Observer struct {
	lease  time.Duration
	joined chan struct{} // closed at the first acknowledgement
	once   sync.Once
	killed atomic.Bool

	mu           sync.Mutex
	dials        int
	all, streams acknowledgements
}

// Acknowledged records that the server has accepted a heartbeat or a renewal.
func (o *Observer) Acknowledged(onStream bool) {
	o.once.Do(func() { close(o.joined) })
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	o.all.record(now, o.lease)
	if onStream {
		o.streams.record(now, o.lease)
	}
}

// Killed says that the peer must send nothing more, not even a release.
func (o *Observer) Killed() bool { return o.killed.Load() }

func (o *Observer) dialed() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.dials++
}

func (o *Observer) reset() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.dials, o.all, o.streams = 0, acknowledgements{}, acknowledgements{}
}

func (o *Observer) addTo(status *Status) {
	o.mu.Lock()
	defer o.mu.Unlock()
	status.Peers++
	status.Dialed += min(o.dials, 1)
	status.Dials += o.dials
	o.all.addTo(&status.All, o.lease)
	o.streams.addTo(&status.Streams, o.lease)
}

type acknowledgements struct {
	count int
	// since is the first one after the last gap of more than a lease duration.
	since, last time.Time
}

func (a *acknowledgements) record(now time.Time, lease time.Duration) {
	if now.Sub(a.last) > lease {
		a.since = now
	}
	a.count++
	a.last = now
}

func (a *acknowledgements) addTo(sum *Renewals, lease time.Duration) {
	sum.Count += a.count
	if time.Since(a.last) > lease {
		return
	}
	sum.Peers++
	if a.since.After(sum.Since) {
		sum.Since = a.since
	}
}
