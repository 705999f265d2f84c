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

// do runs call in its turn. The slot comes first, because tokens gathered while
// waiting for one would be spent in a burst.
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
