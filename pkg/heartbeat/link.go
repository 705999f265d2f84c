package heartbeat

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http/httptrace"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// maxUnanswered renewals cover one lease duration. More would only be a backlog for a server that
	// has been frozen.
	maxUnanswered = 3
	// maxUnansweredChanges is higher, so that a new state need not wait behind renewals.
	maxUnansweredChanges = 2 * maxUnanswered
)

// link is one way to a server: a stream, or a single plain heartbeat. The sender's lock guards it.
type link struct {
	server   int
	isStream bool
	round    int // the sender's, when the link was opened
	cancel   context.CancelFunc

	// dialed is set when TCP has connected, and conn when TLS has too.
	dialed bool
	conn   net.Conn
	stream stream // nil until the upgrade
	// unacknowledged means that the server's machine has not confirmed what was sent, or that this
	// cannot be told.
	unacknowledged bool

	unanswered []message
	lastSent   time.Time
	// waitingSince is when the link began to owe an answer, or zero if it owes none.
	waitingSince time.Time
	// sequence is that of the heartbeat which a renewal repeats. It is zero if the next message must
	// be a heartbeat, which is not sent before retryAt.
	sequence int64
	retryAt  time.Time
	lease    *v1alpha1.PeerLease // from the last answer that had one
}

// message is a heartbeat or a renewal that has been sent.
type message struct {
	beat v1alpha1.PeerLeaseSpec
	sent time.Time
}

// waited returns how long the link has owed an answer.
func (l *link) waited(now time.Time) time.Duration {
	if l.waitingSince.IsZero() {
		return 0
	}
	return now.Sub(l.waitingSince)
}

// seemsAlive says whether the server's machine responds, whatever its process does.
func (l *link) seemsAlive() bool { return l.dialed && !l.unacknowledged }

// maxWait is how long the link may owe an answer, even if nothing else could be tried.
func (l *link) maxWait() time.Duration {
	if l.conn == nil {
		return failover.HandshakeTimeout
	}
	return maxSilence
}

// sendOnStream sends beat if the server lacks it, or else a renewal if one is due.
func (l *link) sendOnStream(beat v1alpha1.PeerLeaseSpec, renewalDue bool, now time.Time) error {
	var changed *v1alpha1.PeerLeaseSpec
	switch {
	case l.stream == nil || now.Before(l.retryAt):
		return nil
	case l.sequence != beat.Sequence && len(l.unanswered) < maxUnansweredChanges:
		changed, l.sequence = new(beat), beat.Sequence
	case !renewalDue || len(l.unanswered) >= maxUnanswered:
		return nil
	}
	l.unanswered, l.lastSent = append(l.unanswered, message{beat, now}), now
	if l.waitingSince.IsZero() {
		l.waitingSince = now
	}
	return l.stream.send(changed)
}

// open starts a link to a server, with a goroutine that reports to s.
func (s *sender) open(server int, isStream bool, beat v1alpha1.PeerLeaseSpec, now time.Time) {
	ctx, cancel := context.WithCancel(s.ctx)
	if s.transport != nil {
		ctx = failover.WithServer(ctx, server)
	}
	l := &link{server: server, isStream: isStream, round: s.round, cancel: cancel, waitingSince: now}
	s.links = append(s.links, l)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		ConnectDone: func(_, _ string, err error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			l.dialed = l.dialed || err == nil
		},
		GotConn: func(info httptrace.GotConnInfo) {
			s.mu.Lock()
			defer s.mu.Unlock()
			l.dialed, l.conn, l.lastSent = true, info.Conn, time.Now()
			if !info.Reused {
				l.waitingSince = l.lastSent // the handshake was an answer of sorts
				s.wake()                    // there is now a connection to watch
			}
		},
	})
	if isStream {
		go func() {
			err := s.readStream(ctx, l)
			s.report(l, func(now time.Time) { s.linkFailed(l, fmt.Errorf("on the lease stream: %w", err), now) })
		}()
		return
	}
	l.unanswered, l.lastSent = []message{{beat, now}}, now
	s.posts.Go(func() { s.post(ctx, l, beat) })
}

// post sends a plain heartbeat.
func (s *sender) post(ctx context.Context, l *link, beat v1alpha1.PeerLeaseSpec) {
	request := &v1alpha1.PeerLease{Spec: beat}
	request.Namespace, request.Name = s.config.Peer.Namespace, s.config.Peer.Name
	lease, err := s.config.Client.CreateLease(ctx, request.Name, request, metav1.CreateOptions{})
	s.report(l, func(now time.Time) {
		if err != nil {
			s.linkFailed(l, err, now)
			return
		}
		l.unanswered[0].sent = l.lastSent // the round trip does not include the handshake
		s.answered(l, leasestream.Answer{Lease: lease}, now)
	})
}

// readStream opens a stream, and reads it until it fails.
func (s *sender) readStream(ctx context.Context, l *link) error {
	opened, err := s.dial(ctx)
	if err != nil {
		return err
	}
	s.report(l, func(time.Time) {
		l.stream = opened
		s.wake()
	})
	for {
		answer, err := opened.receive()
		if err != nil {
			return err
		}
		s.report(l, func(now time.Time) {
			switch {
			case l == s.outgoing:
				s.outgoingAnswered(answer, now)
			case answer.Error != nil:
				s.streamError(l, *answer.Error, now)
			case len(l.unanswered) == 0 || answer.Lease == nil && l.lease == nil:
				s.linkFailed(l, errors.New("the server sent an answer that fits no message"), now)
			default:
				s.answered(l, answer, now)
			}
		})
	}
}
