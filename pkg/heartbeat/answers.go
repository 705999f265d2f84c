package heartbeat

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// answered handles a success of the oldest message on a link. That link wins over any others.
func (s *sender) answered(l *link, answer leasestream.Answer, now time.Time) {
	oldest := l.unanswered[0]
	l.unanswered = slices.Delete(l.unanswered, 0, 1)
	l.waitingSince, l.unacknowledged = time.Time{}, false
	if len(l.unanswered) > 0 {
		l.waitingSince = now
	}
	s.roundTrip = (s.roundTrip + min(now.Sub(oldest.sent), s.duration)) / 2
	s.lastAnswer, s.answeredRound, s.takeOver = now, l.round, false

	// A stream must answer twice to end the backoff, in case each one is closed as soon as it opens.
	if !l.isStream || l.lease != nil {
		clear(s.servers)
	}
	if s.transport != nil && l.lease == nil {
		s.transport.SetCurrent(l.server)
	}
	if answer.Lease != nil {
		l.lease, s.onlyReplica = answer.Lease, answer.OnlyReplica
		s.setDuration(l.lease.Status.DurationSeconds, now)
		if servers := l.lease.Status.Servers; servers != nil && s.transport != nil && s.transport.ServersAnnounced != nil {
			s.transport.ServersAnnounced(servers.URLs)
		}
	}
	// A later message has started the server's timer again, without the extra time.
	if len(l.unanswered) == 0 {
		s.nextRenewal = s.nextRenewal.Add(time.Duration(answer.Skip) * (s.duration / 3))
	}
	if l.isStream {
		s.streams.worked()
	} else {
		s.streams.plainAnswered(s.dial != nil && l.lease.Status.StreamOffered, s.links, now)
	}
	if first := s.links[0]; first != l {
		klog.FromContext(s.ctx).Info("Moved to another connection, since an answer was overdue", "waited", first.waited(now))
	}
	keep := l.isStream && oldest.beat.State != v1alpha1.LeaseStateReleased
	s.closeLinks(func(other *link) bool { return other != l || !keep })
	s.closeOutgoing()
	s.log.succeeded(s.ctx)

	if answer.Lease != nil || s.reportRenewals {
		s.outcome = &outcome{beat: oldest.beat, lease: l.lease}
	}
	s.schedule(now)
	if !l.isStream || l.sequence != s.sequence {
		s.wake() // a heartbeat may have been waiting for this answer
	}
}

// streamError handles an Answer with an error.
func (s *sender) streamError(l *link, status metav1.Status, now time.Time) {
	err := &apierrors.StatusError{ErrStatus: status}
	busy := status.Code == http.StatusTooManyRequests
	if !busy && status.Code < http.StatusInternalServerError || len(l.unanswered) == 0 {
		s.linkFailed(l, err, now)
		return
	}
	// The stream stays open, and the heartbeat is sent again. After a 5xx the link still owes an
	// answer, so other servers are tried meanwhile.
	l.unanswered = slices.Delete(l.unanswered, 0, 1)
	if busy {
		l.waitingSince = time.Time{}
	}
	l.sequence, l.retryAt = 0, s.backOff(l.server, busy, now)
	s.log.failed(s.ctx, fmt.Errorf("renewing the lease: %w", err))
	s.wake()
}

// linkFailed closes a link, and decides what its error means for the next one.
func (s *sender) linkFailed(l *link, err error, now time.Time) {
	if l == s.outgoing {
		s.closeOutgoing()
		return
	}
	s.closeLinks(func(other *link) bool { return other == l })
	s.round++
	s.wake()
	if isFinal(err) {
		if s.transport != nil && apierrors.IsConflict(err) {
			s.transport.SetCurrent(l.server) // for the request that asks who holds the lease
		}
		s.closeLinks(func(*link) bool { return true })
		s.closeOutgoing()
		// The same error may come again and again, and on a stream each costs a connection.
		s.streams.forgetOffer()
		s.outcome = &outcome{err: err}
		return
	}
	if l.isStream && s.streams.failed(l, err, now) {
		klog.FromContext(s.ctx).V(1).Info("Using plain heartbeats", "reason", err)
		return
	}
	if s.transport != nil && l.stream != nil && (apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err)) {
		s.transport.Refresh(s.ctx) // it does not see the errors inside a stream
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		// A balancer would have accepted the connection. This is a server that is restarting, and
		// it is about to have a queue of handshakes.
		s.onlyReplica = true
	}
	s.backOff(l.server, isBusy(err), now)
	s.log.failed(s.ctx, fmt.Errorf("renewing the lease: %w", err))
}

// backOff delays the next attempt at a server, and returns its time. If the server is only busy, the
// delay is long and applies to all, since they share one etcd.
func (s *sender) backOff(server int, busy bool, now time.Time) time.Time {
	b := &s.servers[server]
	b.retryAt = now.Add(retryDelay(b.failures, s.duration))
	b.failures++
	if busy {
		// Shorter than the longest delay of other failures, since the lease is running meanwhile.
		at := now.Add(retryDelay(manyFailures, s.duration*2/3))
		for i := range s.servers {
			s.servers[i].retryAt = at
		}
	}
	return b.retryAt
}

// isFinal says whether err is about the object or its holder, so that no retry can succeed.
func isFinal(err error) bool {
	return apierrors.HasStatusCause(err, v1alpha1.CauseLeaseHeld) || needsRegistration(err)
}

// needsRegistration says whether the object is gone, or no longer declares a lease.
func needsRegistration(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsBadRequest(err) || apierrors.IsInvalid(err)
}

func isBusy(err error) bool {
	return apierrors.IsTooManyRequests(err) || errors.Is(err, refusedError{http.StatusTooManyRequests})
}
