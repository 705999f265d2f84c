package server

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// startupTimeout bounds each wait for etcd or the host before the server listens.
	startupTimeout = 30 * time.Second
	// startupAttempt is short enough to get past a frozen member of either.
	startupAttempt = 5 * time.Second
)

// persist repeats a call to etcd or the host until it succeeds. After a power cut they
// start along with the server, and refuse it or change leader for the first seconds.
func persist(ctx context.Context, call func(context.Context) error) (err error) {
	var logged bool
	_ = wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, startupTimeout, true, func(context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, startupAttempt)
		defer cancel()
		if err = call(ctx); err != nil && !logged {
			klog.FromContext(ctx).Error(err, "Cannot start yet; retrying", "timeout", startupTimeout)
			logged = true
		}
		return err == nil, nil
	})
	return err
}
