package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	pingPeriod  = time.Second
	pingTimeout = 3 * time.Second
	// maxRetryDoublings caps the retry delay for a failing host at 8 ping periods.
	maxRetryDoublings = 3
)

var (
	errPingTimeout = fmt.Errorf("no answer within %s", pingTimeout)
	errNotLeader   = errors.New("this replica is no longer the leader")
)

// Watch pings the hosts. When a host is lost, reconnects or restarts, it requests an Ensure of
// every balancer. It requests one for a single balancer when a host has failed it, or has
// answered too late for the binding's status. A change of the hosts also asks for every balancer.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	defer p.forgetAll()
	p.followHosts(ctx, func(ctx context.Context, h *balancerHost) {
		// Apart from the pings, which a revoked host could hold up.
		var revocations sync.WaitGroup
		defer revocations.Wait()
		revocations.Go(func() { wait.UntilWithContext(ctx, func(context.Context) { p.applyRevocation(h) }, h.period/4) })
		h.watch(ctx, changed, p.healthChanged)
	}, func() { p.notifyOutdated(changed) })
}

// applyRevocation takes a host out while its certificate is revoked, and back once it shows a good one.
func (p *Provider) applyRevocation(h *balancerHost) {
	h.closeRefused()
	if revoked := h.revocation() != nil; h.revoked.Swap(revoked) != revoked {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.announceHosts()
	}
}

func (h *balancerHost) watch(ctx context.Context, changed func(provider.Ref), healthChanged func()) {
	defer h.reset()
	logger := klog.FromContext(ctx).WithValues("host", h.name)
	var (
		epoch              string
		down, pingedBefore bool
		lastHealth         HostHealth
	)
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		started := time.Now()
		reply, err := h.ping(ctx)
		if ctx.Err() != nil {
			return
		}
		// The first epoch seen is not a restart. A new leader ensures every balancer anyway.
		stateChanged := down != (err != nil) || pingedBefore && reply.Epoch != epoch
		h.setReachable(err, stateChanged)
		h.recordPing(started, err == nil, stateChanged)
		epoch, down, pingedBefore = reply.Epoch, err != nil, true
		if stateChanged && down {
			logger.Error(err, "Lost a balancer host")
		} else if stateChanged {
			logger.Info("Bringing a balancer host up to date")
		}
		for _, ref := range h.needingEnsure(stateChanged, down) {
			changed(ref)
		}
		if health, _ := h.health(); health.Up != lastHealth.Up || health.Problem != lastHealth.Problem {
			lastHealth = health
			healthChanged()
		}
	}, h.period)
}

func (h *balancerHost) ping(ctx context.Context) (protocol.PingReply, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, pingTimeout, errPingTimeout)
	defer cancel()
	reply, err := post[protocol.PingReply](ctx, h.client, protocol.PathPing, protocol.Ping{Term: fencing.TermFrom(ctx)})
	if err != nil {
		h.transport.CloseIdleConnections()
		err = cmp.Or(h.revocation(), err)
		// Do not wrap err. It becomes the error of the other calls to this host, and a
		// protocol code such as NotFound would be misread as their answer.
		return protocol.PingReply{}, errors.New(err.Error())
	}
	return reply, nil
}

// setReachable records the result of a ping. A non-nil reason makes calls to the host fail
// with it. stateChanged means that the host was lost, came back or restarted.
func (h *balancerHost) setReachable(reason error, stateChanged bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pinged = true
	if stateChanged {
		h.reconnected = time.Now()
	}
	if h.reachable.Err() != nil {
		h.reachable, h.markUnreachable = context.WithCancelCause(h.lifetime)
		h.lagging.Store(false)
	}
	if reason != nil {
		h.markUnreachable(reason)
	}
}

// needingEnsure returns the balancers that need an Ensure after a ping. all asks for every
// balancer, and down means that the ping failed.
func (h *balancerHost) needingEnsure(all, down bool) []provider.Ref {
	h.mu.Lock()
	defer h.mu.Unlock()
	var refs []provider.Ref
	for _, q := range h.queues {
		idle := q.reported != nil && !q.running
		retry := q.result.err != nil && !down && time.Now().After(q.retryAt)
		wasDeferred := q.deferred
		if q.deferred = all && !down && !q.everAccepted; q.deferred {
			continue
		}
		if all || wasDeferred || idle && (retry || !q.reported.same(q.result)) {
			refs = append(refs, q.ref)
		}
	}
	return refs
}

func (r result) same(other result) bool {
	return fmt.Sprint(r.err) == fmt.Sprint(other.err) && reflect.DeepEqual(r.status, other.status)
}

// reset runs at the end of a term. It cancels all calls and forgets all results, because the
// next leader may change any balancer.
func (h *balancerHost) reset() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.markUnreachable(errNotLeader)
	h.reachable, h.markUnreachable = context.WithCancelCause(h.lifetime)
	for _, q := range h.queues {
		if q.waiting != nil {
			q.waiting.finish(provider.Status{}, errNotLeader)
			q.waiting = nil
		}
	}
	clear(h.queues)
	h.pinged = false
	h.transport.CloseIdleConnections()
}
