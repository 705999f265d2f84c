package remote

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// callTimeout limits a call to a host that still answers pings.
const callTimeout = time.Minute

var (
	errCallTimeout = fmt.Errorf("no answer within %s", callTimeout)
	errSuperseded  = errors.New("superseded by a later call")
)

// balancerHost is one host of a provider. It has its own queue for each balancer, so a slow host
// does not delay the other hosts.
type balancerHost struct {
	*client
	// name is that of a joined host, or else its URL.
	name string
	// uid and address are set for a joined host.
	uid     types.UID
	address netip.AddrPort
	// period is the time between pings, and the first retry delay after a failure.
	period time.Duration
	grace  time.Duration
	// lagging is set when the host misses the grace period, and cleared when it next answers.
	lagging atomic.Bool
	drained atomic.Bool
	// revoked is set while the last certificate that the host showed is revoked. It then gets only pings.
	revoked atomic.Bool

	mu sync.Mutex
	// reachable is the parent context of all calls. It is cancelled with the cause when a ping
	// fails, so that calls fail at once until a ping succeeds.
	reachable       context.Context
	markUnreachable context.CancelCauseFunc
	// reconnected is when pings last showed that the host was lost, came back or restarted. It
	// is zero if that has never happened.
	reconnected time.Time
	// pinged means that a ping has ended in this term, so that reachable can be believed.
	pinged bool
	queues map[string]*changeQueue

	// reportWatcher is the callback of WatchBackends while that runs, and pollErr is why its last poll failed.
	reportWatcher func(provider.Ref)
	pollErr       error

	addresses addressState
}

// changeQueue sends one balancer's changes to one host, one at a time. Each change has the
// balancer's whole state, so a newer one replaces one that is still waiting.
type changeQueue struct {
	ref provider.Ref
	// latest is the last change submitted. waiting is the same change until it is sent, and
	// then nil.
	latest, waiting *change
	running         bool

	// result is the outcome of the last change that finished. After a failure it keeps the
	// ingress of the last success.
	result     result
	resultTime time.Time
	// reported is the result that the binding's status shows. It is nil during an Ensure and
	// after a failed one, which the binding controller retries by itself.
	reported *result
	// failures counts failed changes in a row. The next try is due at retryAt.
	failures int
	retryAt  time.Time
	// everAccepted means that the host has accepted this balancer before. When the host
	// reconnects, such balancers are sent first and the others are deferred by one ping, so
	// that they cannot take the ports of the accepted ones.
	everAccepted, deferred bool

	// Changes are numbered from 1. applied is the last that the host accepted, and promised the last
	// that an Ensure succeeded with, on any host. While applied is lower, this host is behind.
	applied, promised int
	reports           reportState
}

// result is a host's answer about a balancer.
type result struct {
	status provider.Status
	err    error
}

// change is a call that alters a balancer.
type change struct {
	*pendingReply[provider.Status]
	number  int
	deletes bool
	send    func(context.Context) (provider.Status, error)
	// after, if set, runs once the reply is delivered and before the next change is sent. It
	// returns whether the host has the current backends even if it refused the spec. That is
	// stored in backendsCurrent.
	after           func(context.Context, error) bool
	backendsCurrent atomic.Bool
}

func (p *Provider) newHost(name, url, serverName string) *balancerHost {
	h := &balancerHost{
		client: newClient(url, serverName, p.credentials, p.checkRevoked),
		name:   name, period: p.period, grace: p.grace, queues: map[string]*changeQueue{}, addresses: newAddressState(),
	}
	h.reachable, h.markUnreachable = context.WithCancelCause(h.lifetime)
	return h
}

func compareNames(a, b *balancerHost) int { return strings.Compare(a.name, b.name) }

// callContext returns a context for one call. It ends early if the host becomes unreachable.
func (h *balancerHost) callContext() (context.Context, context.CancelFunc) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return context.WithTimeoutCause(h.reachable, callTimeout, errCallTimeout)
}

// submit queues a change, and returns its pending reply.
func (h *balancerHost) submit(ref provider.Ref, c *change) *pendingReply[provider.Status] {
	h.mu.Lock()
	defer h.mu.Unlock()
	q := h.queues[ref.ID]
	if q == nil {
		q = &changeQueue{ref: ref}
		h.queues[ref.ID] = q
	}
	// A retried deletion reuses the one that is running or has succeeded. If each retry sent a
	// new one, a host that is slower than the grace period would never be seen to finish.
	if last := q.latest; c.deletes && last != nil && last.deletes && (!last.finished() || last.err == nil) {
		return last.pendingReply
	}
	if q.waiting != nil {
		q.waiting.finish(provider.Status{}, errSuperseded)
	}
	c.pendingReply, c.number = newPendingReply[provider.Status](h), 1
	if q.latest != nil {
		c.number += q.latest.number
	}
	q.latest, q.waiting, q.reported = c, c, nil
	if !q.running {
		q.running = true
		go h.run(q)
	}
	return c.pendingReply
}

func (h *balancerHost) run(q *changeQueue) {
	for c := h.take(q); c != nil; c = h.take(q) {
		ctx, cancel := h.callContext()
		status, err := c.send(ctx)
		h.record(q, c, result{status: status, err: err})
		c.finish(status, err)
		if c.after != nil {
			c.backendsCurrent.Store(c.after(ctx, err))
		}
		cancel()
	}
}

func (h *balancerHost) take(q *changeQueue) *change {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := q.waiting
	q.waiting, q.running = nil, c != nil
	return c
}

func (h *balancerHost) record(q *changeQueue, c *change, r result) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.err == nil {
		q.failures, q.everAccepted, q.applied = 0, true, c.number
		if q.reports.awaitsChange && q.applied >= q.promised {
			q.reports.awaitsChange = false
			h.reportChanged(q)
		}
	} else {
		// Keep the ingress: clients may still reach a host that this server cannot.
		r.status.Ingress = q.result.status.Ingress
		q.retryAt = time.Now().Add(h.period << min(q.failures, maxRetryDoublings))
		q.failures++
	}
	q.result, q.resultTime = r, time.Now()
}

// publishResult ends an Ensure that has succeeded. It returns the host's latest result for the
// balancer, and records that the binding's status shows it.
func (h *balancerHost) publishResult(id string) result {
	h.mu.Lock()
	defer h.mu.Unlock()
	q := h.queues[id]
	if q == nil {
		return result{}
	}
	q.reported, q.promised = new(q.result), q.latest.number
	if q.applied < q.promised {
		q.reports.awaitsChange = true
		h.reportChanged(q)
	}
	return q.result
}

// awaitLatestChange waits until the host has answered the balancer's latest change. It fails
// unless the host has the current backends.
func (h *balancerHost) awaitLatestChange(ctx context.Context, id string) error {
	var latest *change
	h.mu.Lock()
	if q := h.queues[id]; q != nil {
		latest = q.latest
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
	if _, refused := errors.AsType[*provider.RefusedError](latest.err); refused && latest.backendsCurrent.Load() {
		return nil
	}
	return latest.err
}

func (h *balancerHost) forget(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.queues, id)
}
