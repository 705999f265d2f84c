package heartbeat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// defaultDuration paces retries until the server has told the real duration.
	defaultDuration = 15 * time.Second
	minRetryDelay   = 50 * time.Millisecond
	maxRetryDelay   = 2 * time.Second
	// maxTimeout bounds any one request. Registration gets all of it, since it may
	// wait on admission webhooks.
	maxTimeout = 10 * time.Second
)

// renewer is the state of the renewal loop. Only Run's goroutine uses it.
type renewer struct {
	*Heartbeat
	duration            time.Duration
	registered          bool
	registeredAddresses []string
	uid                 types.UID           // of the object as registered
	reported            v1alpha1.LeaseState // empty until the lease has been acquired
	acquired            *metav1.MicroTime   // when the lease was acquired, by the server's clock
	failures            int
	// stopWriting stops retryWrite, if it is running.
	stopWriting func()
}

func newRenewer(h *Heartbeat) *renewer {
	r := &renewer{Heartbeat: h, duration: defaultDuration, stopWriting: func() {}}
	if seconds := h.config.Peer.Spec.Lease.DurationSeconds; seconds > 0 {
		r.duration = time.Duration(seconds) * time.Second
	}
	return r
}

// run returns nil when ctx ends, or ErrSuperseded.
func (r *renewer) run(ctx context.Context) error {
	logger := klog.FromContext(ctx)
	for r.config.WaitReady != nil && !r.config.WaitReady(ctx) {
		if !sleep(ctx, 100*time.Millisecond, nil) {
			return nil
		}
	}
	defer func() { r.stopWriting() }()
	var logged time.Time
	for ctx.Err() == nil {
		start := time.Now()
		err := r.step(ctx)
		switch {
		case errors.Is(err, ErrSuperseded):
			return err
		case ctx.Err() != nil:
		case err == nil:
			if r.failures > 0 {
				logger.Info("Heartbeats are getting through", "failedAttempts", r.failures)
			}
			r.failures = 0
			// Register new addresses only straight after a successful heartbeat, which shows that
			// this process still holds the lease. Otherwise it could overwrite its successor's
			// addresses.
			if r.registered = slices.Equal(r.registeredAddresses, r.currentAddresses()); r.registered {
				sleep(ctx, r.duration/3-time.Since(start), r.changed)
			}
		default:
			// Log the first two failures and then two a minute, so that an outage does not fill the
			// disk.
			if r.failures < 2 || time.Since(logged) > 30*time.Second {
				logger.Error(httpproxy.Explain(err), "Heartbeat failed; retrying")
				logged = time.Now()
			}
			sleep(ctx, retryDelay(r.failures, r.duration)-time.Since(start), r.changed)
			r.failures++
		}
	}
	return nil
}

// step sends one heartbeat, after registering if need be.
func (r *renewer) step(ctx context.Context) error {
	if !r.registered {
		r.stopWriting()
		r.registeredAddresses = r.currentAddresses()
		uid, writePending, err := r.register(ctx)
		if err != nil {
			return fmt.Errorf("registering: %w", err)
		}
		if writePending {
			writing, cancel := context.WithCancel(ctx)
			var writer sync.WaitGroup
			writer.Go(func() { r.retryWrite(writing) })
			r.stopWriting = func() {
				cancel()
				writer.Wait()
			}
		}
		r.registered, r.uid = true, uid
	}

	ctx, cancel := context.WithTimeout(ctx, requestTimeout(r.failures, r.duration))
	defer cancel()
	// Set takeOver until the first success, so that a restarted process displaces its predecessor.
	beat := r.nextHeartbeat(r.reported == "")
	answer, err := r.config.Client.CreateLease(ctx, beat.Name, beat, metav1.CreateOptions{})
	if apierrors.HasStatusCause(err, v1alpha1.CauseLeaseHeld) {
		return r.handleLeaseHeld(ctx)
	}
	if err != nil {
		// The object is gone, or no longer declares a lease.
		if apierrors.IsNotFound(err) || apierrors.IsBadRequest(err) || apierrors.IsInvalid(err) {
			r.registered = false
		}
		return fmt.Errorf("renewing the lease: %w", err)
	}

	if seconds := answer.Status.DurationSeconds; seconds > 0 {
		r.duration = time.Duration(seconds) * time.Second
	}
	if r.reported != beat.Spec.State {
		r.reported = beat.Spec.State
		klog.FromContext(ctx).Info("Holding the lease", "state", r.reported, "holder", r.holder, "duration", r.duration)
	}
	if r.uid != "" && answer.UID != "" && answer.UID != r.uid {
		r.registered = false
		return errors.New("the object was deleted and made anew by someone else")
	}
	if r.acquired == nil {
		// Only handleLeaseHeld needs the time, so if this read fails it can wait for the next
		// heartbeat.
		peer, err := r.config.Client.Get(ctx, beat.Name, metav1.GetOptions{})
		if err == nil && peer.Status.Lease != nil && peer.Status.Lease.Holder == r.holder {
			r.acquired = peer.Status.Lease.AcquireTime
		}
	}
	return nil
}

// handleLeaseHeld finds out who holds the lease, after the server has refused a heartbeat. It
// returns ErrSuperseded only if that is a later process of this peer. In the other cases the loop
// goes on, and takes the lease back where there is another holder.
func (r *renewer) handleLeaseHeld(ctx context.Context) error {
	peer, err := r.config.Client.Get(ctx, r.config.Peer.Name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("reading who holds the lease: %w", err)
	}
	record := peer.Status.Lease
	switch {
	case record == nil:
		return errors.New("the lease was refused, but now has no holder")
	case r.config.Registration == Replace && !hasLabels(peer, r.config.Peer.Labels):
		err = errors.New("the lease is held on an object that someone else made")
	case record.AcquireTime.Before(r.acquired):
		// The holder is a predecessor from a restored backup. Taking it for a successor would stop
		// every peer that has restarted since the backup.
		err = errors.New("the lease is recorded for an earlier process, as after a restore of the server's storage")
	default:
		return fmt.Errorf("%w: %q", ErrSuperseded, record.Holder)
	}
	r.registered, r.reported, r.acquired = false, "", nil
	return err
}

// retryDelay backs off to at most a third of the lease duration. After an outage, the server gives
// each holder only one duration in which to renew.
func retryDelay(failures int, duration time.Duration) time.Duration {
	limit := min(minRetryDelay<<min(failures, 10), duration/3, maxRetryDelay)
	return wait.Jitter(limit/2, 1)
}

// requestTimeout is a third of the lease duration at first, which leaves time for a second attempt
// before the lease lapses. After a failure it is two thirds, in case the server is only slow. It is
// never a whole duration, which is all the time that the server allows after an outage.
func requestTimeout(failures int, duration time.Duration) time.Duration {
	return min(duration/3*time.Duration(1+min(failures, 1)), maxTimeout)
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
