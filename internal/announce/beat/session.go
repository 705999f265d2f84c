// Package beat carries heartbeats between the balancer hosts of one provider.
//
// Each pair of hosts shares a key, so no third can forge their heartbeats. Each heartbeat also repeats
// the mark of a recent one from its receiver. That proves it new, without clocks that agree or anything on disk.
package beat

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

const (
	// maxEchoAge is how old the heartbeat that another repeats may be.
	maxEchoAge = time.Second
	// replyGap limits the replies to outdated heartbeats, which anyone can replay.
	replyGap = 10 * time.Millisecond
)

var (
	// errOutdated is also what the first heartbeat after a start or a partition gets.
	errOutdated = errors.New("outdated heartbeat")
	errRepeated = errors.New("repeated heartbeat")
)

// session is the state of the heartbeats with one other host. It does no I/O.
type session struct {
	began time.Time
	// sent is the mark of the last heartbeat to that host.
	sent mark
	// accepted and acceptedEcho are of the last heartbeat that was accepted from it.
	accepted, acceptedEcho mark
	repliedAt              time.Time
}

func newSession(now time.Time) *session {
	return &session{began: now, sent: mark{Session: rand.Uint64()}}
}

// next returns the heartbeat to send now.
func (s *session) next(now time.Time, sender string, status rule.Status) message {
	s.sent.Clock = max(s.sent.Clock+1, int64(now.Sub(s.began)))
	return message{sender: sender, mark: s.sent, echo: s.accepted, status: status}
}

// accept checks that an authentic heartbeat is recent, and later than all before.
func (s *session) accept(now time.Time, m *message) error {
	switch {
	case m.echo.Session != s.sent.Session || now.Sub(s.began)-time.Duration(m.echo.Clock) > maxEchoAge:
		return errOutdated
	case m.mark.Session == s.accepted.Session && m.mark.Clock <= s.accepted.Clock:
		return errRepeated
	case m.mark.Session != s.accepted.Session && m.echo.Clock <= s.acceptedEcho.Clock:
		// It is from before the sender's restart.
		return errRepeated
	}
	s.accepted, s.acceptedEcho = m.mark, m.echo
	return nil
}

// reply returns a heartbeat that repeats the mark of an outdated one, so that its sender can accept it and catch up.
func (s *session) reply(now time.Time, outdated *message, sender string, status rule.Status) (_ message, ok bool) {
	if now.Sub(s.repliedAt) < replyGap {
		return message{}, false
	}
	m := s.next(now, sender, status)
	m.echo, s.repliedAt = outdated.mark, now
	return m, true
}
