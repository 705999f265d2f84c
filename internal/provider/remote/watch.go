package remote

import (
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
	// maxRetryDoublings caps the pause between tries on a failing host at 8 s.
	maxRetryDoublings = 3
)

var (
	errPingTimeout = fmt.Errorf("no answer within %s", pingTimeout)
	errNotLeading  = errors.New("this replica no longer leads")
)

// Watch pings the hosts. It asks for every balancer again when a host is lost,
// returns or restarts, and for a single one when a host has failed it.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	var watchers sync.WaitGroup
	for _, h := range p.hosts {
		watchers.Go(func() { h.watch(ctx, changed) })
	}
	watchers.Wait()
}

func (h *host) watch(ctx context.Context, changed func(provider.Ref)) {
	defer h.reset()
	logger := klog.FromContext(ctx).WithValues("host", h.url)
	var (
		epoch       string
		down, known bool
	)
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		reply, err := h.ping(ctx)
		if ctx.Err() != nil {
			return
		}
		// The first epoch is no news: a new leader ensures every balancer anyway.
		moved := down != (err != nil) || known && reply.Epoch != epoch
		h.setContact(err, moved)
		epoch, down, known = reply.Epoch, err != nil, true
		if moved && down {
			logger.Error(err, "Lost a balancer host")
		} else if moved {
			logger.Info("Bringing a balancer host up to date")
		}
		for _, ref := range h.due(moved, down) {
			changed(ref)
		}
	}, h.period)
}

func (h *host) ping(ctx context.Context) (protocol.PingReply, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, pingTimeout, errPingTimeout)
	defer cancel()
	reply, err := post[protocol.PingReply](ctx, h.client, protocol.PathPing, protocol.Ping{Term: fencing.TermFrom(ctx)})
	if err != nil {
		h.transport.CloseIdleConnections()
		// Not wrapped: it becomes the error of other calls, which its code is not about.
		return protocol.PingReply{}, errors.New(err.Error())
	}
	return reply, nil
}

// setContact gives the host up for a reason, or takes it back if that is nil.
func (h *host) setContact(reason error, interrupted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if interrupted {
		h.returned = time.Now()
	}
	if h.contact.Err() != nil {
		h.contact, h.endContact = context.WithCancelCause(context.Background())
		h.lagging.Store(false)
	}
	if reason != nil {
		h.endContact(reason)
	}
}

// due returns the balancers that need an Ensure.
func (h *host) due(all, down bool) []provider.Ref {
	h.mu.Lock()
	defer h.mu.Unlock()
	var refs []provider.Ref
	for _, l := range h.lanes {
		settled := l.reported != nil && !l.running
		retry := l.result.err != nil && !down && time.Now().After(l.retryAt)
		wasDeferred := l.deferred
		if l.deferred = all && !down && !l.incumbent; l.deferred {
			continue
		}
		if all || wasDeferred || settled && (retry || !l.reported.same(l.result)) {
			refs = append(refs, l.ref)
		}
	}
	return refs
}

func (r result) same(other result) bool {
	return fmt.Sprint(r.err) == fmt.Sprint(other.err) && reflect.DeepEqual(r.status, other.status)
}

// reset ends the calls of a term, and forgets what the next leader may change.
func (h *host) reset() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.endContact(errNotLeading)
	h.contact, h.endContact = context.WithCancelCause(context.Background())
	for _, l := range h.lanes {
		if l.waiting != nil {
			l.waiting.finish(provider.Status{}, errNotLeading)
			l.waiting = nil
		}
	}
	clear(h.lanes)
	h.transport.CloseIdleConnections()
}
