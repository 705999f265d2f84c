package proxy

import (
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// limitRecovery is how long no client must be turned away before the proxy stops being Degraded.
// Near the limit clients are turned away in bursts, and the status must not follow each one.
const limitRecovery = 30 * time.Second

// limit bounds the connections of all balancers together.
type limit struct {
	size  int64
	slots *semaphore.Weighted
	// turnedAway is set by acquire, and cleared by trouble.
	turnedAway atomic.Bool
	// recoversAt belongs to the engine's goroutine.
	recoversAt time.Time
}

func newLimit(size int64) *limit { return &limit{size: size, slots: semaphore.NewWeighted(size)} }

// acquire takes a slot until release, or returns false if the client must be turned away.
func (l *limit) acquire() bool {
	if l.slots.TryAcquire(1) {
		return true
	}
	l.turnedAway.Store(true)
	return false
}

func (l *limit) release() { l.slots.Release(1) }

func (l *limit) err() error {
	return fmt.Errorf("the proxy is turning clients away at its limit of %d connections; raise its limit on open files (LimitNOFILE or ulimit -n) by %d for each further connection, and restart it",
		l.size, descriptorsPerConnection)
}

// trouble says whether clients were turned away lately.
func (l *limit) trouble(now time.Time) hostlb.Trouble {
	if l.turnedAway.Swap(false) {
		l.recoversAt = now.Add(limitRecovery)
	}
	if now.Before(l.recoversAt) {
		return hostlb.Trouble{Message: l.err().Error()}
	}
	return hostlb.Trouble{}
}
