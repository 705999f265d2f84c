package heartbeat

import (
	"context"
	"net/http/httptrace"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
)

const (
	// defaultDuration paces retries until the server has told the real duration.
	defaultDuration = 15 * time.Second
	minRetryDelay   = 50 * time.Millisecond
	maxRetryDelay   = 2 * time.Second
	// maxTimeout bounds a registration, which may wait on admission webhooks.
	maxTimeout = 10 * time.Second
	// maxSilence is how long a connection that seems alive may owe an answer.
	maxSilence = 30 * time.Second
	// manyFailures gives the longest retryDelay.
	manyFailures = 5
)

// retryDelay backs off to between a quarter and a half of the lease duration. After an outage, the
// server gives each holder only one duration in which to renew.
func retryDelay(failures int, duration time.Duration) time.Duration {
	limit := min(minRetryDelay<<(2*min(failures, manyFailures)), duration/2, 2*maxRetryDelay)
	return wait.Jitter(limit/2, 1)
}

// slowRetryDelay is for what the lease can do without, such as a stream that was refused.
func slowRetryDelay(failures int) time.Duration {
	return wait.Jitter(min(time.Second<<min(failures, 10), 5*time.Minute), 1)
}

// overdueAfter is how long an answer may take before another server is tried. A renewal is sent with
// two thirds of the lease left, so on a quick link there is time to try three more.
func overdueAfter(duration, roundTrip time.Duration) time.Duration {
	return min(duration/6, 3*time.Second) + roundTrip*3/2
}

// requestTimeout is how long to wait where nothing shows that the server is there. It is less than a
// duration, which is all the time that the server allows after an outage.
func requestTimeout(duration time.Duration) time.Duration {
	return min(duration*2/3, maxTimeout)
}

// withPatientTimeout is like context.WithTimeout, but does not count the time that a request spends
// in the server's queue of TLS handshakes. Giving up there would only add another to the queue.
func withPatientTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := time.AfterFunc(timeout, func() { cancel(context.DeadlineExceeded) })
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		TLSHandshakeStart: func() { timer.Reset(failover.HandshakeTimeout) },
		GotConn:           func(httptrace.GotConnInfo) { timer.Reset(timeout) },
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// sleep waits for d to pass or wake to deliver, and returns false if ctx ends first.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
		return false
	case <-wake:
	case <-time.After(d):
	}
	return true
}
