package heartbeat

import (
	"context"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
)

// failureLog logs the first two failures in a row and then two a minute, so that an outage does not
// fill the disk.
type failureLog struct {
	mu       sync.Mutex
	failures int
	last     error
	logged   time.Time
}

func (f *failureLog) failed(ctx context.Context, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failures < 2 || time.Since(f.logged) > 30*time.Second {
		klog.FromContext(ctx).Error(httpproxy.Explain(err), "Heartbeat failed; retrying")
		f.logged = time.Now()
	}
	f.failures++
	f.last = err
}

func (f *failureLog) succeeded(ctx context.Context) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failures > 0 {
		klog.FromContext(ctx).Info("Heartbeats are getting through", "failedAttempts", f.failures)
		f.failures, f.last = 0, nil
	}
}

// lastFailure is nil after a success.
func (f *failureLog) lastFailure() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return httpproxy.Explain(f.last)
}
