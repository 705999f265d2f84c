package remote

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// callTimeout bounds a change on a host that still answers pings.
const callTimeout = time.Minute

var (
	errCallTimeout = fmt.Errorf("no answer within %s", callTimeout)
	errSuperseded  = errors.New("a later call took this one's place")
)

// host is one URL. Each balancer has a lane to it, so a slow host falls behind by itself.
type host struct {
	*client
	// period is the time between pings, and the first pause after a failure.
	period time.Duration
	grace  time.Duration
	// lagging is set from when a caller stops waiting for the host until it next answers.
	lagging atomic.Bool

	mu sync.Mutex
	// contact ends, with the reason, when the host is given up on. Calls then fail at once.
	contact    context.Context
	endContact context.CancelCauseFunc
	// returned is when the host last came back or restarted, or zero.
	returned time.Time
	lanes    map[string]*lane
}

// lane carries one balancer's changes, one at a time. Each is the whole state, so
// only the latest of those that wait is sent.
type lane struct {
	ref provider.Ref
	// latest is the last change submitted, and waiting the same if it is not yet sent.
	latest, waiting *change
	running         bool

	// result is that of the last change to finish, with the last ingress that the host gave.
	result result
	// reported is the result that the binding's status was made from. It is nil
	// after a failed Ensure, which the caller retries by itself.
	reported *result
	// failures counts failed changes in a row. The next try is due at retryAt.
	failures int
	retryAt  time.Time
	// incumbent means that the host has taken the balancer at some time. Others
	// are deferred by one ping when it returns, so that they get no incumbent's port.
	incumbent, deferred bool
}

// result is a host's answer about a balancer.
type result struct {
	status provider.Status
	err    error
}

// change is a call that alters a balancer.
type change struct {
	*pending[provider.Status]
	deletes bool
	send    func(context.Context) (provider.Status, error)
	// after, if set, runs once the result is out and before the lane's next change.
	// It says whether a host that refused the spec has no stale backends all the same.
	after    func(context.Context, error) bool
	followed atomic.Bool
}

func newHost(c *client) *host {
	h := &host{client: c, period: pingPeriod, grace: defaultGrace, lanes: map[string]*lane{}}
	h.contact, h.endContact = context.WithCancelCause(context.Background())
	return h
}

// bounded returns a context for a call, which ends early if the host is given up on.
func (h *host) bounded() (context.Context, context.CancelFunc) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return context.WithTimeoutCause(h.contact, callTimeout, errCallTimeout)
}

// submit queues a change, and returns where its answer will be.
func (h *host) submit(ref provider.Ref, c *change) *pending[provider.Status] {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.lanes[ref.ID]
	if l == nil {
		l = &lane{ref: ref}
		h.lanes[ref.ID] = l
	}
	// Or else each retry of a deletion would leave a slow host behind anew.
	if last := l.latest; c.deletes && last != nil && last.deletes && (!last.finished() || last.err == nil) {
		return last.pending
	}
	if l.waiting != nil {
		l.waiting.finish(provider.Status{}, errSuperseded)
	}
	c.pending = newPending[provider.Status](h)
	l.latest, l.waiting, l.reported = c, c, nil
	if !l.running {
		l.running = true
		go h.run(l)
	}
	return c.pending
}

func (h *host) run(l *lane) {
	for c := h.take(l); c != nil; c = h.take(l) {
		ctx, cancel := h.bounded()
		status, err := c.send(ctx)
		h.record(l, result{status: status, err: err})
		c.finish(status, err)
		if c.after != nil {
			c.followed.Store(c.after(ctx, err))
		}
		cancel()
	}
}

func (h *host) take(l *lane) *change {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := l.waiting
	l.waiting, l.running = nil, c != nil
	return c
}

func (h *host) record(l *lane, r result) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.err == nil {
		l.failures, l.incumbent = 0, true
	} else {
		// Clients may still reach a host that we cannot.
		r.status.Ingress = l.result.status.Ingress
		l.retryAt = time.Now().Add(h.period << min(l.failures, maxRetryDoublings))
		l.failures++
	}
	l.result = r
}

// report returns the host's last word on a balancer, and notes that the binding shows it.
func (h *host) report(id string) result {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.lanes[id]
	if l == nil {
		return result{}
	}
	l.reported = new(l.result)
	return l.result
}

// caughtUp waits until the host has answered the balancer's latest change.
func (h *host) caughtUp(ctx context.Context, id string) error {
	var latest *change
	h.mu.Lock()
	if l := h.lanes[id]; l != nil {
		latest = l.latest
	}
	h.mu.Unlock()
	if latest == nil {
		return nil
	}
	select {
	case <-latest.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if _, refused := errors.AsType[*provider.RefusedError](latest.err); refused && latest.followed.Load() {
		return nil
	}
	return latest.err
}

func (h *host) forget(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.lanes, id)
}
