package streams

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	firstMessageTimeout = 10 * time.Second
	// idleTimeout is how long a stream stays open after its lease has run out. A client that was only
	// frozen or cut off then needs no new handshake.
	idleTimeout  = time.Minute
	closeTimeout = time.Second
	// refusalPause slows a client that sends on after a 429 or 5xx.
	refusalPause = 50 * time.Millisecond
)

// errDone ends a stream after its last answer has been sent.
var errDone = errors.New("the stream is over")

// stream is one connection. Its timer goes on after the connection has closed, since only Released
// gives a lease up.
type stream struct {
	hub    *Hub
	peer   cache.ObjectName
	caller *caller
	conn   *websocket.Conn
	timer  timer

	// changedAt is the etcd revision of the last change to the peer that the hub has seen.
	changedAt    atomic.Int64
	checkPending atomic.Bool
	// closed says that the connection is closed, and ended that serve has returned too.
	closed, ended atomic.Bool
	// keepOpenUntil spares a stream whose heartbeats are only waiting, or being refused for now.
	keepOpenUntil     atomic.Pointer[time.Time]
	nextAuthorization atomic.Pointer[time.Timer]
	// stopAwaitingRevocation is called once the stream has ended and its timer has stopped.
	stopAwaitingRevocation func()

	// mu is held while a message is handled, and for every write.
	mu sync.Mutex
	// beat is the last heartbeat, which a renewal repeats.
	beat *peering.PeerLeaseSpec
	// accepted is the lease that the timer is for. It is nil before the first, and after a release.
	accepted *acceptance
	// refused means that beat got an error, so accepted is from an earlier heartbeat.
	refused bool
	// waitingSince is when the storage began to owe a decision on a message, or zero. Messages that
	// were sent behind that one may be as old.
	waitingSince time.Time
	// keyWritten is false while the timer's key may have yet to reach etcd.
	keyWritten bool
	// told is the last lease that was sent to the client, and toldReplicas what that answer said of the replicas.
	told         *acceptance
	toldReplicas *replicaView
}

// serve answers messages until the stream ends.
func (s *stream) serve() {
	s.hub.openStreams.Inc()
	defer s.hub.openStreams.Dec()
	defer s.ended.Store(true)
	defer s.keepAuthorized()()
	var err error
	for err == nil {
		err = s.serveMessage()
	}
	if errors.Is(err, errShuttingDown) {
		s.close(websocket.CloseGoingAway, err.Error())
	} else {
		s.close(websocket.CloseNormalClosure, "")
	}
}

func (s *stream) serveMessage() error {
	kind, reader, err := s.conn.NextReader()
	if err != nil {
		return err
	}
	var message []byte
	var length int64
	if kind == websocket.TextMessage {
		message, err = io.ReadAll(reader)
	} else {
		length, err = io.Copy(io.Discard, reader) // Unlike ReadAll, this allocates nothing.
	}
	if err != nil {
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed.Load():
		return errDone // The message was read ahead.
	case length > 0:
		return s.refuse(apierrors.NewBadRequest("a binary message must be empty"))
	case kind == websocket.BinaryMessage:
		return s.renew()
	}
	decoded, err := leasestream.DecodeHeartbeat(message)
	s.beat = &peering.PeerLeaseSpec{}
	if err := errors.Join(err, v1alpha1.Convert_v1alpha1_PeerLeaseSpec_To_peering_PeerLeaseSpec(&decoded, s.beat, nil)); err != nil {
		return s.refuse(apierrors.NewBadRequest(err.Error()))
	}
	return s.heartbeat(true)
}

// renew answers from memory if it can, and otherwise handles the last heartbeat again.
func (s *stream) renew() error {
	if s.beat == nil {
		return s.refuse(apierrors.NewBadRequest("the first message must be a heartbeat"))
	}
	now := time.Now()
	if s.refused || s.accepted == nil || !s.timer.renew(now) || !s.accepted.final {
		return s.heartbeat(false)
	}
	s.waitingSince = now
	select {
	case <-s.hub.confirmations.request():
	case <-s.hub.ctx.Done():
		return errShuttingDown
	}
	_ = s.checkRecord() // If it finds a refusal, so will the heartbeat below.
	if s.closed.Load() {
		return errDone
	}
	if s.changedAt.Load() > s.accepted.validAt || !s.told.sameLease(s.accepted) || !s.hub.replicas.Load().tellsSame(s.toldReplicas) {
		return s.heartbeat(false)
	}
	s.waitingSince = time.Time{}
	if skip := renewalsToSkip(s.hub.Overload(), s.accepted.duration); skip > 0 {
		s.timer.allowSkipping(skip)
		return s.acknowledge(websocket.BinaryMessage, []byte{skip})
	}
	return s.acknowledge(websocket.BinaryMessage, nil)
}

// heartbeat has s.beat handled as a POST would be, and sends the answer.
func (s *stream) heartbeat(isText bool) error {
	s.keepOpenUntil.Store(new(time.Now().Add(idleTimeout)))
	mayRepeat := !isText && !s.refused
	lease, err := s.submit()
	if err != nil {
		return s.refuse(err)
	}
	replicas := s.hub.replicas.Load()
	if mayRepeat && s.told.sameLease(s.accepted) && replicas.tellsSame(s.toldReplicas) {
		return s.acknowledge(websocket.BinaryMessage, nil)
	}
	lease.Status.StreamOffered, lease.Status.Servers = true, replicas.serversFor(s.caller.attributes.GetUser())
	answer := leasestream.Answer{Lease: &v1alpha1.PeerLease{}, OnlyReplica: replicas.alone}
	if err := v1alpha1.Convert_peering_PeerLease_To_v1alpha1_PeerLease(lease, answer.Lease, nil); err != nil {
		return s.refuse(err)
	}
	s.told, s.toldReplicas = s.accepted, replicas
	message, err := json.Marshal(answer)
	if err != nil {
		return s.refuse(err)
	}
	if err := s.acknowledge(websocket.TextMessage, message); err != nil || s.accepted != nil {
		return err
	}
	return errDone // The lease was released.
}

func (s *stream) acknowledge(kind int, message []byte) error {
	s.hub.renewals.Inc()
	return s.conn.WriteMessage(kind, message)
}

// refuse answers with an error. It returns nil if the client may try again on this stream.
func (s *stream) refuse(cause error) error {
	status := responsewriters.ErrorToAPIStatus(cause)
	message, err := json.Marshal(leasestream.Answer{Error: status})
	if err == nil {
		err = s.conn.WriteMessage(websocket.TextMessage, message)
	}
	if err != nil || status.Code != http.StatusTooManyRequests && status.Code < http.StatusInternalServerError {
		return errors.Join(errDone, err)
	}
	time.Sleep(refusalPause)
	return nil
}

// fail ends the stream with an error. The caller must not hold s.mu.
func (s *stream) fail(cause error) {
	// Start the timeout before locking, since a blocked write may hold s.mu.
	defer s.closeAfterTimeout().Stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(cause)
}

// failLocked is fail for a caller that holds s.mu.
func (s *stream) failLocked(cause error) {
	defer s.closeAfterTimeout().Stop()
	_ = s.refuse(cause)
	s.close(websocket.CloseNormalClosure, "")
}

// closeAfterTimeout stops a client that reads nothing from keeping its stream by blocking a write.
func (s *stream) closeAfterTimeout() *time.Timer {
	return time.AfterFunc(closeTimeout, func() { s.close(websocket.CloseNormalClosure, "") })
}

// close may be called from any goroutine.
func (s *stream) close(code int, reason string) {
	if !s.closed.Swap(true) {
		// The client may have gone.
		_ = s.conn.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(code, reason), time.Now().Add(closeTimeout))
		_ = s.conn.Close()
	}
}

// closeIfIdle closes the stream if its lease has long run out, or never ran.
func (s *stream) closeIfIdle(now time.Time) {
	if !s.closed.Load() && s.timer.stoppedBefore(now.Add(-idleTimeout)) && now.After(*s.keepOpenUntil.Load()) {
		go s.close(websocket.ClosePolicyViolation, "no heartbeat came in time")
	}
}
