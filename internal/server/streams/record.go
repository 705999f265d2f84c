package streams

import (
	"context"
	"fmt"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

// storageTimeout bounds the handling of one heartbeat.
const storageTimeout = 10 * time.Second

const reasonStalled = "the lease ran out while the replica was stalled"

// acceptance is the lease that a heartbeat got.
type acceptance struct {
	uid    types.UID
	record peering.PeerLeaseSpec
	// acquired tells the record from a later one with the same contents.
	acquired *metav1.MicroTime
	// duration is the lease's, and toldSeconds what the client was told. A flapping peer is told less.
	duration    time.Duration
	toldSeconds int32
	// final is false if the same heartbeat could get another answer with no change to the object, as
	// when a flapping peer's state is not yet recorded.
	final bool
	// validAt is an etcd revision at which the peer had this lease.
	validAt int64
}

func (a *acceptance) sameLease(b *acceptance) bool {
	return a != nil && b != nil && a.uid == b.uid && a.record == b.record && a.toldSeconds == b.toldSeconds
}

func (a *acceptance) isFor(record *peering.LeaseRecord) bool {
	return a.acquired.Equal(record.AcquireTime) &&
		a.record == peering.PeerLeaseSpec{Holder: record.Holder, State: record.State, Sequence: record.Sequence, Message: record.Message}
}

// submit hands s.beat to the storage, and sets s.accepted, s.refused and the timer by the result.
func (s *stream) submit() (lease *peering.PeerLease, err error) {
	defer func() { s.refused = err != nil }()
	ctx, cancel := s.storageContext()
	defer cancel()
	// What is read from etcd after this is at least as new.
	seen := s.hub.Changes.Revision()
	leases := &streamLeases{Leases: s.hub.Leases, stream: s}
	if s.waitingSince.IsZero() {
		s.waitingSince = time.Now()
	}
	var record *peering.LeaseRecord
	err = onOwnStack(func() (err error) {
		lease, record, err = s.hub.Heartbeats.CreateOnStream(ctx, s.peer.Name, *s.beat, leases)
		return err
	})
	if err == nil || apierrors.IsTooManyRequests(err) {
		s.waitingSince = time.Time{}
	}
	if err != nil {
		return nil, err
	}
	s.beat.TakeOver = false
	if lease.Spec.State == peering.LeaseStateReleased {
		s.accepted = nil
		s.timer.stop()
		return lease, nil
	}
	// The timer may have run out during a slow write.
	if err := s.startTimer(ctx, lease.UID, leases.duration); err != nil {
		return nil, apierrors.NewServiceUnavailable(err.Error())
	}
	s.accepted = &acceptance{
		uid: lease.UID, record: lease.Spec, acquired: record.AcquireTime, duration: leases.duration, toldSeconds: lease.Status.DurationSeconds,
		validAt: max(seen, revisionOf(lease)),
		final:   lease.Spec.State == s.beat.State && (s.beat.State != peering.LeaseStateNotReady || lease.Spec.Message == s.beat.Message),
	}
	s.hub.retireClosed(s)
	return lease, nil
}

// startTimer returns once the peer's key is in etcd.
func (s *stream) startTimer(ctx context.Context, peer types.UID, duration time.Duration) error {
	if s.timer.start(peer, duration, time.Now()) || !s.keyWritten {
		err := s.hub.Keys.Flush(ctx)
		s.keyWritten = err == nil
		return err
	}
	return nil
}

// streamLeases times every record of a peer with its stream's one timer. It leaves revoking to the
// plain heartbeats' store, since the record that is replaced may be theirs.
type streamLeases struct {
	peerendpoint.Leases
	stream   *stream
	duration time.Duration
}

// Grant refuses a heartbeat that has waited for etcd for longer than its lease. The peer may have died
// and expired since, and unlike a request, a message is not cancelled when its sender goes.
func (l *streamLeases) Grant(ctx context.Context, peer types.UID, _ string, ttl time.Duration) error {
	if s := l.stream; time.Since(s.waitingSince) > ttl && s.hub.confirmations.failedAfter(s.waitingSince) {
		s.close(websocket.CloseGoingAway, reasonStalled)
		return errDone
	}
	return l.start(ctx, peer, ttl)
}

// Renew asks for a new record if the duration has been shortened. That ends the old record's other
// timers, of a plain heartbeat or an earlier stream, which would keep a dead peer alive for the old duration.
func (l *streamLeases) Renew(ctx context.Context, peer types.UID, _ string, ttl time.Duration) (bool, error) {
	if before := l.stream.accepted; before != nil && ttl < before.duration {
		return false, nil
	}
	err := l.start(ctx, peer, ttl)
	return err == nil, err
}

// IsCurrent looks only until the stream has had an answer. Later heartbeats must take their turn at
// etcd, which holds a peer to its share.
func (l *streamLeases) IsCurrent(ctx context.Context, peer metav1.Object) bool {
	s := l.stream
	if s.told != nil || s.refused || !s.hub.Keys.HasLease() {
		return false
	}
	select {
	case <-s.hub.confirmations.request():
		return s.hub.Changes.LastWrite(s.peer.String()) == revisionOf(peer)
	case <-ctx.Done():
		return false
	}
}

func (l *streamLeases) start(ctx context.Context, peer types.UID, ttl time.Duration) error {
	l.duration = ttl
	return l.stream.startTimer(ctx, peer, ttl)
}

// checkRecordSoon follows a change to the peer's object. If the record is no longer this stream's, it
// stops the timer, and ends the stream if the holder has lost the lease.
// Renewals do not depend on it: they check changedAt themselves.
func (s *stream) checkRecordSoon() {
	if s.checkPending.Swap(true) {
		return
	}
	go func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.checkPending.Store(false)
		// The lock is kept until the error is sent, since a heartbeat in between could take the lease back.
		if err := s.checkRecord(); err != nil {
			s.failLocked(err)
		}
	}()
}

// checkRecord reads the peer if it has changed. The caller must hold s.mu.
func (s *stream) checkRecord() error {
	accepted := s.accepted
	if accepted == nil || s.changedAt.Load() <= accepted.validAt {
		return nil
	}
	ctx, cancel := s.storageContext()
	defer cancel()
	seen := s.hub.Changes.Revision()
	object, err := s.hub.Peers.Get(ctx, s.peer.Name, &metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		s.timer.stop()
		return err
	} else if err != nil {
		return nil // The next renewal reads it again.
	}

	peer := object.(*peering.PeerEndpoint)
	record := peer.Status.Lease
	switch {
	case peer.UID != accepted.uid || record == nil || peer.Spec.Lease == nil:
		s.timer.stop()
	case accepted.isFor(record) && record.EndTime != nil && s.timer.running() && !s.refused:
		// The lease expired while this replica was stalled. The renewals that have waited since then may be
		// from a peer that has died, and must not bring it back. A live one reconnects.
		s.timer.stop()
		s.close(websocket.CloseGoingAway, reasonStalled)
	case accepted.isFor(record) && !accepted.final && peer.Status.Flapping == nil && s.timer.running() && !s.refused && !s.closed.Load():
		// A flapping peer's delay was lifted. A binding may have no other backend, so do not wait for a renewal.
		_, _ = s.submit() // If it fails, the next renewal tries again.
	case accepted.isFor(record):
		if record.EndTime == nil && time.Duration(peer.Spec.Lease.DurationSeconds)*time.Second == accepted.duration {
			accepted.validAt = max(seen, revisionOf(peer))
		}
	case s.refused && record.Holder == s.beat.Holder:
		// A write that timed out may have made this record, and then the timer is its only one.
	default:
		// The new record has a key of its own.
		s.timer.stop()
		if !s.closed.Load() {
			return s.finalRefusal(ctx)
		}
	}
	return nil
}

// finalRefusal returns the error that the stream's next renewal would get, if it would end the stream.
func (s *stream) finalRefusal(ctx context.Context) error {
	dryRun := &metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	if _, err := s.hub.Heartbeats.Create(ctx, s.peer.Name, &peering.PeerLease{Spec: *s.beat}, nil, dryRun); apierrors.IsConflict(err) {
		return err
	}
	return nil
}

// storageContext is like that of a heartbeat's request.
func (s *stream) storageContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(request.WithNamespace(request.WithUser(s.hub.ctx, s.caller.attributes.GetUser()), s.peer.Namespace), storageTimeout)
}

// revisionOf is the etcd revision of an object's last write.
func revisionOf(object metav1.Object) int64 {
	revision, _ := strconv.ParseInt(object.GetResourceVersion(), 10, 64)
	return revision
}

// onOwnStack runs work on a new goroutine, and turns a panic into an error, as a request's handler would.
// The storage needs a deep stack, which each stream's goroutine would otherwise keep.
func onOwnStack(work func() error) error {
	result := make(chan error, 1)
	go func() {
		defer func() {
			if cause := recover(); cause != nil {
				klog.Background().Error(nil, "A lease stream's heartbeat panicked", "cause", cause, "stack", string(debug.Stack()))
				result <- apierrors.NewInternalError(fmt.Errorf("panic: %v", cause))
			}
		}()
		result <- work()
	}()
	return <-result
}
