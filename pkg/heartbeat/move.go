package heartbeat

import (
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// followTransport starts afresh when the transport has a new certificate or new servers. The server
// ends a stream once the certificate that opened it has expired, so a stream must be replaced before
// then. It becomes s.outgoing, and renews the lease until another link has answered.
func (s *sender) followTransport() {
	if s.transport == nil {
		return
	}
	generation := s.transport.Generation()
	if generation == s.generation {
		return
	}
	s.generation, s.servers = generation, make([]backoff, len(s.transport.URLs()))
	if i := slices.IndexFunc(s.links, func(l *link) bool { return l.stream != nil }); i >= 0 {
		s.closeOutgoing()
		s.outgoing = s.links[i]
		s.outgoing.server = 0 // its number may be gone
		s.links = slices.Delete(s.links, i, i+1)
	}
	s.closeLinks(func(*link) bool { return true })
	s.round++
}

func (s *sender) sendOnOutgoing(beat v1alpha1.PeerLeaseSpec, renewalDue bool, now time.Time) {
	if l := s.outgoing; l != nil && (l.waited(now) >= maxSilence || l.sendOnStream(beat, renewalDue, now) != nil) {
		s.closeOutgoing()
	}
}

// outgoingAnswered leaves an error to the new link, which will get the same unless it is passing.
func (s *sender) outgoingAnswered(answer leasestream.Answer, now time.Time) {
	l := s.outgoing
	if len(l.unanswered) == 0 || answer.Error != nil && isFinal(&apierrors.StatusError{ErrStatus: *answer.Error}) {
		s.closeOutgoing()
		return
	}
	l.unanswered, l.waitingSince = slices.Delete(l.unanswered, 0, 1), time.Time{}
	if answer.Error != nil {
		l.sequence, l.retryAt = 0, now.Add(retryDelay(manyFailures, s.duration*2/3))
	} else if answer.Lease != nil {
		l.lease = answer.Lease
		s.setDuration(answer.Lease.Status.DurationSeconds, now)
	}
	s.schedule(now)
}

func (s *sender) closeOutgoing() {
	if s.outgoing != nil {
		s.outgoing.cancel()
		s.outgoing = nil
	}
}
