package heartbeat

import (
	"errors"
	"slices"
	"time"
)

// maxFruitless is how many streams in a row may reach a server and get no lease from it, without
// being refused outright, before plain heartbeats are tried.
const maxFruitless = 3

// streamPolicy decides between streams and plain heartbeats.
type streamPolicy struct {
	// offered outlasts a stream, so that the next is opened with no other request before it.
	offered bool
	// proven means that a stream has answered since the last plain heartbeat did.
	proven    bool
	fruitless int
	refusals  int
	// retryAt is the time before which offers are ignored.
	retryAt time.Time
}

// wanted says whether a link that joins links should be a stream. Until one has answered, a proxy may
// be swallowing them, so a second attempt is a plain heartbeat.
func (p *streamPolicy) wanted(links []*link) bool {
	return p.offered && (p.proven || !slices.ContainsFunc(links, reachedAsStream))
}

func reachedAsStream(l *link) bool { return l.isStream && l.conn != nil }

func (p *streamPolicy) worked() { *p = streamPolicy{offered: true, proven: true} }

// plainAnswered notes the answer to a plain heartbeat, which has won over links.
func (p *streamPolicy) plainAnswered(offer bool, links []*link, now time.Time) {
	if p.offered && slices.ContainsFunc(links, reachedAsStream) {
		p.refused(now)
	}
	p.offered, p.proven = offer && !now.Before(p.retryAt), false
}

// failed notes the end of a stream, and says whether that was a refusal.
func (p *streamPolicy) failed(l *link, err error, now time.Time) bool {
	if l.conn != nil && l.lease == nil {
		p.fruitless++
	}
	// Going back to plain heartbeats costs the server a write, so do not do it at the first sign that
	// it is busy.
	refusal := errors.As(err, new(refusedError)) && (!p.proven || !isBusy(err))
	if !refusal && p.fruitless < maxFruitless {
		return false
	}
	p.refused(now)
	return true
}

func (p *streamPolicy) refused(now time.Time) {
	*p = streamPolicy{refusals: p.refusals + 1, retryAt: now.Add(streamRetryDelay(p.refusals))}
}
