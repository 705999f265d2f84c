package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Drain announces a planned stop. It waits until every balancer has stopped sending new connections
// to the peer, and the open ones have ended or timed out. Keep serving, and keep Run running, until
// it returns. The peer cannot become Ready again afterwards.
//
// It returns at once if no heartbeat was ever sent. While the server is unreachable only ctx ends
// the wait, so give it a deadline.
func (h *Heartbeat) Drain(ctx context.Context) error {
	h.setState(v1alpha1.LeaseStateDraining, "")
	if !h.sent.Load() {
		return nil
	}
	// Poll and do not watch: a drain is short, and a watch on a frozen replica would deliver
	// nothing for all of it.
	for attempt := 0; ; attempt++ {
		pending := h.checkDrained(ctx)
		if pending == nil || !h.sent.Load() {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for the drain: %w (%w)", context.Cause(ctx), httpproxy.Explain(pending))
		case <-h.done:
			return errors.Join(errors.New("the heartbeat ended before the drain did"), h.err)
		case <-time.After(min(minRetryDelay<<min(attempt, 10), 500*time.Millisecond)):
		}
	}
}

// checkDrained returns nil if the drain is over, or else an error that says what it is waiting for.
func (h *Heartbeat) checkDrained(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	peer, err := h.config.Client.Get(ctx, h.config.Peer.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) && h.config.Registration == LeaseOnly {
		return nil // with LeaseOnly, Run will not create it again, so it will never be Drained
	}
	if err != nil {
		return err
	}
	// Wait until our own Draining state is stored. Before that, Drained=True can only come from an
	// operator's spec.drain, which could be unset while this process is stopping.
	if record := peer.Status.Lease; record == nil || record.Holder != h.holder || record.State != v1alpha1.LeaseStateDraining {
		return errors.New("the server has not recorded it")
	}
	if !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionDrained) {
		return errors.New("the peer is not yet Drained")
	}
	return nil
}

// release gives the lease up after ctx has ended.
func (h *Heartbeat) release(ctx context.Context, s *sender) error {
	h.setState(v1alpha1.LeaseStateReleased, "")
	if !h.sent.Load() || errors.Is(context.Cause(ctx), failover.ErrCertificateRefused) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), h.config.ReleaseTimeout)
	defer cancel()
	s.prepareRelease(h.config.ReleaseTimeout)
	for ctx.Err() == nil {
		switch result := s.await(ctx, true); {
		case result == nil:
		case apierrors.IsNotFound(result.err), apierrors.HasStatusCause(result.err, v1alpha1.CauseLeaseHeld):
			return nil
		case result.err != nil:
			s.log.failed(ctx, result.err)
			sleep(ctx, retryDelay(1, h.config.ReleaseTimeout), nil)
		case result.beat.State == v1alpha1.LeaseStateReleased:
			klog.FromContext(ctx).Info("Released the lease")
			return nil
		}
	}
	return fmt.Errorf("releasing the lease, which will expire instead: %w", cmp.Or(s.log.lastFailure(), ctx.Err()))
}
