package overload

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// maxWriters lets etcd put many writes in one sync. The changes of live peers have as many again of
	// their own, so that they never wait for returning peers.
	maxWriters = 24
	// maxWritersWhenSlow applies to returning peers while renewals are slow.
	maxWritersWhenSlow = 2
	// maxWaiting is a quarter of the heartbeats that may be in flight. So two full queues leave half
	// of those to renewals.
	maxWaiting          = 512
	maxWaitingOfOneUser = maxWaiting / 2
)

// writeQueue bounds the heartbeats of one kind that are reading from etcd and writing to it.
type writeQueue struct {
	kind   string
	signal *Signal
	limit  func() int

	mu      sync.Mutex
	writers int
	waiting fairQueue
}

// enter waits for a turn, or returns a 429. After a turn, the caller must call leave.
func (q *writeQueue) enter(ctx context.Context, identity string, patience time.Duration) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	t := &ticket{turn: make(chan struct{})}
	q.mu.Lock()
	ownLineIsFull, isFull := q.waiting.lengthOf(identity) >= maxWaitingOfOneUser, q.waiting.length >= maxWaiting
	if !ownLineIsFull && !isFull {
		q.waiting.push(identity, t)
		q.dispatch()
	}
	q.mu.Unlock()
	if ownLineIsFull {
		return overShare(useLookup)
	} else if isFull {
		return q.refuse()
	}

	began := time.Now()
	select {
	case <-t.turn:
	case <-ctx.Done():
	case <-time.After(patience):
	}
	if time.Since(began) > longWait {
		q.signal.Raise()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.waiting.remove(t) {
		return nil
	}
	q.dispatch()
	if err := ctx.Err(); err != nil {
		return err
	}
	return q.refuse()
}

func (q *writeQueue) leave() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.writers--
	q.dispatch()
}

// dispatch gives out the turns that are free. The caller holds mu.
func (q *writeQueue) dispatch() {
	for q.waiting.length > 0 && q.writers < q.limit() {
		q.writers++
		close(q.waiting.pop().turn)
	}
	heartbeatsWaiting.WithLabelValues(q.kind).Set(float64(q.waiting.length))
}

func (q *writeQueue) refuse() error {
	q.signal.Raise()
	refusals.WithLabelValues(refusedForCapacity).Inc()
	return apierrors.NewTooManyRequests("too many heartbeats are waiting to be written", retryAfterSeconds)
}

// isLong reports whether a full round of writers is waiting.
func (q *writeQueue) isLong() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiting.length >= maxWriters
}
