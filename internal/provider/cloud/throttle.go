package cloud

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// throttle keeps calls to a cloud within its configured concurrency and rate.
type throttle struct {
	slots   chan struct{}
	limiter *rate.Limiter
}

func newThrottle(concurrency int, callsPerSecond float64, burst int) *throttle {
	limit := rate.Inf
	if callsPerSecond > 0 {
		limit = rate.Limit(callsPerSecond)
	}
	return &throttle{slots: make(chan struct{}, concurrency), limiter: rate.NewLimiter(limit, max(burst, 1))}
}

// do runs call once both limits allow it. It takes the concurrency slot before the rate token:
// calls that queued for a slot with their tokens already taken could all start in one burst.
func (t *throttle) do(ctx context.Context, call func() error) error {
	select {
	case t.slots <- struct{}{}:
		defer func() { <-t.slots }()
	case <-ctx.Done():
		return &provider.RetryError{After: time.Second, Message: "waiting for a turn under the provider's concurrency limit"}
	}
	if t.limiter.Wait(ctx) != nil {
		return &provider.RetryError{After: time.Second, Message: "waiting for a turn under the provider's rate limit"}
	}
	return call()
}

// throttled is throttle.do for a call that returns a value.
func throttled[T any](ctx context.Context, t *throttle, call func() (T, error)) (value T, err error) {
	err = t.do(ctx, func() (err error) {
		value, err = call()
		return err
	})
	return value, err
}
