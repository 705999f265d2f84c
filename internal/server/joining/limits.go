package joining

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

const (
	// refusalDelay is the least time that a refusal takes. It slows a caller that keeps asking, and
	// hides whether an invitation was found.
	refusalDelay = 300 * time.Millisecond

	// grantsPerSecond bounds joins, and apart from them renewals. Each costs a signature and a write.
	grantsPerSecond = 250
	// lookupsPerSecond bounds the reads from etcd for callers whose secret matches nothing in the cache.
	lookupsPerSecond = 50
	// A key renews about three times a day, or once a second with the shortest lifetime.
	renewalsOfAKeyPerSecond, renewalsOfAKeyAtOnce = 2, 10
	rememberedKeys                                = 4096

	// maxYield is how long a batch of joins, or a renewal, gives way to heartbeats.
	maxYield = 500 * time.Millisecond
)

// limits tell callers apart by what they have proved, and not by address: a whole fleet may share
// one. So a guesser uses up nothing that the holder of a token or a key needs.
type limits struct {
	lookups, joins, renewals *rate.Limiter
	behind                   func() bool

	mu    sync.Mutex
	byKey *lru.Cache
}

func newLimits(behind func() bool) *limits {
	return &limits{
		lookups:  rate.NewLimiter(lookupsPerSecond, lookupsPerSecond),
		joins:    rate.NewLimiter(grantsPerSecond, grantsPerSecond),
		renewals: rate.NewLimiter(grantsPerSecond, grantsPerSecond),
		behind:   behind, byKey: lru.New(rememberedKeys),
	}
}

// awaitJoins waits until a batch may run. A token has one batch at a time, so tokens take turns.
func (l *limits) awaitJoins(ctx context.Context, count int) error {
	l.yield(ctx)
	if l.joins.WaitN(ctx, count) != nil {
		return errBusy
	}
	return nil
}

// awaitRenewal holds a key to its share, and then waits until the renewal may run.
func (l *limits) awaitRenewal(ctx context.Context, keyHash string) error {
	if !l.shareOf(keyHash).Allow() {
		return errBusy
	}
	l.yield(ctx)
	if l.renewals.Wait(ctx) != nil {
		return errBusy
	}
	return nil
}

func (l *limits) shareOf(keyHash string) *rate.Limiter {
	l.mu.Lock()
	defer l.mu.Unlock()
	if share, ok := l.byKey.Get(keyHash); ok {
		return share.(*rate.Limiter)
	}
	share := rate.NewLimiter(renewalsOfAKeyPerSecond, renewalsOfAKeyAtOnce)
	l.byKey.Add(keyHash, share)
	return share
}

func (l *limits) yield(ctx context.Context) {
	for began := time.Now(); l.behind() && time.Since(began) < maxYield && ctx.Err() == nil; {
		pause(ctx, maxYield/10)
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
