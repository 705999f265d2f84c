package remote

import (
	"context"
	"errors"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
)

// defaultGrace is how long a call waits for the other hosts after the first has succeeded, so
// that it normally reports the results of all of them. A host that takes longer is marked as
// lagging, and calls do not wait for it until it next answers.
const defaultGrace = 250 * time.Millisecond

var errNoAnswerYet = errors.New("no answer yet")

// pendingReply is one host's reply to a call. value and err are set once done is closed.
type pendingReply[T any] struct {
	host  *balancerHost
	value T
	err   error
	done  chan struct{}
}

func newPendingReply[T any](h *balancerHost) *pendingReply[T] {
	return &pendingReply[T]{host: h, done: make(chan struct{})}
}

func (p *pendingReply[T]) finish(value T, err error) {
	p.value, p.err = value, err
	if _, answered := errors.AsType[*protocol.Error](err); answered || err == nil {
		p.host.lagging.Store(false)
	}
	close(p.done)
}

func (p *pendingReply[T]) finished() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// callEach starts call on every host concurrently. The calls are cancelled when ctx ends.
func callEach[T any](ctx context.Context, hosts []*balancerHost, call func(context.Context, *balancerHost) (T, error)) []*pendingReply[T] {
	calls := make([]*pendingReply[T], len(hosts))
	for i, h := range hosts {
		calls[i] = newPendingReply[T](h)
		go func() {
			callCtx, cancel := h.callContext()
			defer cancel()
			defer context.AfterFunc(ctx, cancel)()
			calls[i].finish(call(callCtx, h))
		}()
	}
	return calls
}

// awaitAll waits until all calls have finished, for at most limit.
func awaitAll[T any](ctx context.Context, calls []*pendingReply[T], limit time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for _, c := range calls {
		select {
		case <-c.done:
		case <-ctx.Done():
		}
	}
}

// gather waits until one call has succeeded and the grace period after it has passed, or until
// all calls have finished or ctx ends. It returns the successful replies, and a failure for
// each other host.
func gather[T any](ctx context.Context, calls []*pendingReply[T]) ([]T, failures) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	arrived := make(chan error, len(calls))
	for _, c := range calls {
		go func() {
			select {
			case <-c.done:
				arrived <- c.err
			case <-ctx.Done():
				arrived <- ctx.Err()
			}
		}()
	}
	for range calls {
		if <-arrived == nil {
			break
		}
	}

	graceCtx, stop := context.WithTimeout(ctx, calls[0].host.grace)
	defer stop()
	var values []T
	var failed failures
	for _, c := range calls {
		if !c.host.lagging.Load() {
			select {
			case <-c.done:
			case <-graceCtx.Done():
			}
		}
		switch {
		case !c.finished():
			c.host.lagging.Store(true)
			failed = append(failed, failure{c.host.name, errNoAnswerYet})
		case c.err != nil:
			failed = append(failed, failure{c.host.name, c.err})
		default:
			values = append(values, c.value)
		}
	}
	return values, failed
}

// callReachable returns the replies of the hosts that answer in time. It fails only if none does.
func callReachable[T any](ctx context.Context, hosts []*balancerHost, call func(context.Context, *balancerHost) (T, error)) ([]T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	values, failed := gather(ctx, callEach(ctx, hosts, call))
	if len(values) == 0 {
		return nil, failed
	}
	return values, nil
}

// callAll returns the replies of all hosts. It fails if any host does.
func callAll[T any](ctx context.Context, hosts []*balancerHost, call func(context.Context, *balancerHost) (T, error)) ([]T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var values []T
	for _, reply := range callEach(ctx, hosts, call) {
		if <-reply.done; reply.err != nil {
			return nil, failures{{reply.host.name, reply.err}}
		}
		values = append(values, reply.value)
	}
	return values, nil
}
