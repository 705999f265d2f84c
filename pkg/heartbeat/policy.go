package heartbeat

import (
	"errors"
	"slices"
	"time"
)

// maxFruitless is how many streams in a row may end with no lease, without being refused outright,
// before plain heartbeats are tried.
const maxFruitless = 3

// streamPolicy decides between streams and plain heartbeats.
type streamPolicy struct {
	// offered outlasts a stream, so that the next is opened with no other request before it.
	offered bool
	// proven means that a stream has answered since the last plain heartbeat did.
	proven bool
	// fruitless and refusals count since a stream last answered.
	fruitless, refusals int
	// retryAt is the time before which offers are ignored.
	retryAt time.Time
}

// wanted says whether a link that joins links should be a stream. Until one has answered, a proxy or
// the client's own transport may be swallowing them, so a second attempt is a plain heartbeat.
func (p *streamPolicy) wanted(links []*link) bool {
	return p.offered && (p.proven || !slices.ContainsFunc(links, isStream))
}

func isStream(l *link) bool { return l.isStream }

func (p *streamPolicy) worked() { *p = streamPolicy{offered: true, proven: true} }

// forgetOffer keeps to plain heartbeats until one is accepted.
func (p *streamPolicy) forgetOffer() { p.offered, p.proven = false, false }

// plainAnswered notes the answer to a plain heartbeat, which has won over links.
func (p *streamPolicy) plainAnswered(offer bool, links []*link, now time.Time) {
	if p.offered && slices.ContainsFunc(links, isStream) {
		p.refused(now)
	}
	p.offered, p.proven = offer && !now.Before(p.retryAt), false
}

// failed notes the end of a stream, and says whether that was a refusal.
func (p *streamPolicy) failed(l *link, err error, now time.Time) bool {
	// Where streams have worked, a failure to connect only means that the server is down.
	if l.lease == nil && (l.conn != nil || !p.proven) {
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
	*p = streamPolicy{refusals: p.refusals + 1, retryAt: now.Add(slowRetryDelay(p.refusals))}
}
