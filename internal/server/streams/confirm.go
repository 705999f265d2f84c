package streams

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// confirmTimeout is short, so that the next attempt soon goes to another etcd member.
	confirmTimeout = time.Second
	confirmRetry   = 20 * time.Millisecond
	// A confirmation costs as much as ten renewals. The more peers there are, the longer the pause
	// between two, so that each serves many.
	pausePerPeer = 10 * time.Microsecond
	maxPause     = 25 * time.Millisecond
)

// confirmer runs one confirmation at a time, for all who asked before it began.
type confirmer struct {
	confirm    func(context.Context) error
	countPeers func() int
	wanted     chan struct{}

	mu sync.Mutex
	// next is closed when the next confirmation to begin has succeeded. It is nil until someone asks.
	next chan struct{}
	// lastFailure is when a confirmation last failed.
	lastFailure time.Time
}

func newConfirmer(confirm func(context.Context) error, countPeers func() int) *confirmer {
	return &confirmer{confirm: confirm, countPeers: countPeers, wanted: make(chan struct{}, 1)}
}

// request returns a channel that is closed once a confirmation that began after the call has succeeded.
func (c *confirmer) request() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = make(chan struct{})
		c.wanted <- struct{}{}
	}
	return c.next
}

func (c *confirmer) run(ctx context.Context) {
	for {
		select {
		case <-c.wanted:
		case <-ctx.Done():
			return
		}
		c.mu.Lock()
		done := c.next
		c.next = nil
		c.mu.Unlock()

		began := time.Now()
		if wait.PollUntilContextCancel(ctx, confirmRetry, true, c.try) != nil {
			return
		}
		close(done)
		// A sleep of under a millisecond would take a whole one.
		if pause := min(time.Duration(c.countPeers())*pausePerPeer, maxPause) - time.Since(began); pause >= time.Millisecond {
			time.Sleep(pause)
		}
	}
}

func (c *confirmer) try(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	err := c.confirm(ctx)
	if err != nil {
		klog.FromContext(ctx).V(3).Info("Cannot acknowledge renewals on streams yet", "err", err)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.lastFailure = time.Now()
	}
	return err == nil, nil
}

func (c *confirmer) failedAfter(moment time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastFailure.After(moment)
}
