package binding

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"k8s.io/klog/v2"
)

const (
	defaultWorkers     = 32
	defaultCallTimeout = 30 * time.Second
)

var (
	errDeposed = errors.New("this replica no longer leads")
	errBusy    = errors.New("an earlier call to the provider has still not returned")
)

// call is one call to a provider.
type call struct {
	verb string
	// balancer, if set, is the ID of a balancer that may have no other such call in flight.
	balancer string
	// timeout replaces the provider's.
	timeout time.Duration
}

// invoke calls the provider with a deadline that holds even if the provider
// ignores it, and turns a panic into an error.
func invoke[T any](ctx context.Context, l *lane, c call, f func(context.Context) (T, error)) (value T, err error) {
	if ctx.Err() != nil || !l.leading() {
		return value, errDeposed
	}
	if c.balancer != "" {
		if _, busy := l.provider.Busy.LoadOrStore(c.balancer, struct{}{}); busy {
			return value, errBusy
		}
	}
	timeout := cmp.Or(c.timeout, l.provider.CallTimeout, defaultCallTimeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	start := time.Now()
	defer func() { l.metrics.observeCall(l.name, c.verb, err, time.Since(start)) }()

	type answer struct {
		value T
		err   error
	}
	answers := make(chan answer, 1)
	go func() {
		var a answer
		defer func() { answers <- a }()
		defer l.provider.Busy.Delete(c.balancer)
		defer recoverInto(ctx, &a.err)
		a.value, a.err = f(ctx)
	}()
	select {
	case a := <-answers:
		return a.value, a.err
	case <-ctx.Done():
	}
	// A provider that honours the deadline can say better what it was waiting for.
	select {
	case a := <-answers:
		if errors.Is(a.err, context.DeadlineExceeded) {
			a.err = fmt.Errorf("the provider did not finish within %v: %w", timeout, a.err)
		}
		return a.value, a.err
	case <-time.After(min(timeout, time.Second)):
		return value, fmt.Errorf("the provider did not finish within %v", timeout)
	}
}

func recoverInto(ctx context.Context, err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("the provider panicked: %v", cause)
		klog.FromContext(ctx).Error(*err, "Recovered from a panic", "stack", string(debug.Stack()))
	}
}
