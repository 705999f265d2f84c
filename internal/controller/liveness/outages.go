package liveness

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	pingPeriod = 200 * time.Millisecond
	// minOutage is the shortest gap between pings that counts as an outage. A shorter one cannot
	// cost a lease: even the shortest, of 2 s, is renewed with 1.3 s left.
	minOutage = time.Second
	// maxGraceDurations limits the total grace of one lapse: it ends once etcd has worked for this
	// many lease durations. Otherwise repeated outages, as from one bad etcd member, would extend
	// it for ever.
	maxGraceDurations = 2
)

// outageTracker pings etcd, and takes a gap between successful pings for an outage: this process
// could not reach etcd, was stalled, or was not yet the leader. Heartbeats may have failed then
// through no fault of their senders.
type outageTracker struct {
	mu       sync.Mutex
	lastPing time.Time
	// uptime is how long etcd has worked in this term. Each successful ping adds pingPeriod.
	uptime time.Duration
	// past lists outages, oldest and longest first. A new outage replaces those that were no longer
	// than it, because it gives every lease at least as much grace as they do.
	past []outage
}

type outage struct {
	end    time.Time
	length time.Duration
}

func (o *outageTracker) watch(ctx context.Context, ping func(context.Context) error) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if ping(ctx) == nil {
			o.recordPing(time.Now())
		}
	}, pingPeriod)
}

// recordPing notes a successful ping.
func (o *outageTracker) recordPing(now time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	gap := now.Sub(o.lastPing)
	if o.lastPing.IsZero() {
		// Nothing is known of the time before this term, so count it as an endless outage.
		gap = math.MaxInt64
	}
	o.lastPing = now
	o.uptime += pingPeriod
	if gap >= minOutage {
		o.past = append(slices.DeleteFunc(o.past, func(old outage) bool { return old.length <= gap }), outage{now, gap})
	}
}

func (o *outageTracker) currentUptime() time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.uptime
}

// grace returns how much longer a lapsed lease must wait before it may expire. lapsedAt is the
// uptime at which the lapse was first seen.
//
// A holder gets one full lease duration after the end of an outage. For example, if etcd came back
// 5 s ago, a 15 s lease has 10 s of grace. An outage shorter than a third of the duration gives
// none, because it can have cost only one renewal.
func (o *outageTracker) grace(duration, lapsedAt time.Duration, now time.Time) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.uptime-lapsedAt >= maxGraceDurations*duration {
		return 0
	}
	threshold := max(duration/3, minOutage)
	if o.lastPing.IsZero() || now.Sub(o.lastPing) >= threshold {
		// An outage is going on, or no ping has yet shown that it is over. Have the caller ask
		// again soon.
		return minOutage
	}
	var grace time.Duration
	for _, past := range o.past {
		if past.length >= threshold {
			grace = max(grace, past.end.Add(duration).Sub(now))
		}
	}
	return grace
}
