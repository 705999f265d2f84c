//go:build e2e

package fault

import (
	"context"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// streamCounts shows that streams took part in a history.
type streamCounts struct {
	// TakeOvers and Renewals were acknowledged.
	TakeOvers, Renewals, Refusals int
	// Displaced counts the renewals that were sent on a kept stream after its lease was taken.
	Displaced int
}

// leaseStream is a contender's stream. The zero value is a closed one.
type leaseStream struct {
	conn *framework.Stream
	peer string
	// renewal is what an empty message means: the last accepted heartbeat, without takeOver.
	renewal leaseCall
	// lastSent is when the last acknowledged message was sent.
	lastSent int64
}

func (s *leaseStream) open(ctx context.Context, client *framework.Client, peer string) (err error) {
	s.close()
	s.peer = peer
	s.conn, err = client.OpenStream(ctx, namespace, peer)
	return err
}

func (s *leaseStream) isOpenFor(peer string) bool { return s.conn != nil && s.peer == peer }

func (s *leaseStream) close() {
	if s.conn != nil {
		s.conn.Close()
	}
	*s = leaseStream{}
}

// sendOn sends a heartbeat on a stream, and tells whether it was answered.
func (h *leaseHistory) sendOn(ctx context.Context, s *leaseStream, call leaseCall) bool {
	sent := h.now()
	result := resultOf(s.conn.Heartbeat(ctx, call.heartbeat()))
	if call.takeOver && result.accepted() {
		h.count(&h.onStreams.TakeOvers)
	}
	h.recordOn(s, sent, call, result)
	return !result.unknown
}

// renew sends a renewal on a stream, and tells whether it was answered.
func (h *leaseHistory) renew(ctx context.Context, s *leaseStream) bool {
	sent := h.now()
	result := resultOf(s.conn.Renew(ctx))
	if result.accepted() {
		h.count(&h.onStreams.Renewals)
	}
	h.recordOn(s, sent, s.renewal, result)
	return !result.unknown
}

// recordOn records a message's outcome. It closes the stream unless the holder can go on with it, so an answer
// that comes late is never taken for that of the next message.
func (h *leaseHistory) recordOn(s *leaseStream, sent int64, call leaseCall, result leaseResult) {
	if result.refusal != "" {
		h.count(&h.onStreams.Refusals)
	}
	if result.refusal != "" && s.renewal.holder != "" {
		// The refusal may have come unasked, at any time since the last acknowledged message. Then this
		// message got no answer.
		h.record(s.peer, sent, call, leaseResult{unknown: true})
		sent, result.orOf = s.lastSent, s.renewal
	}
	h.record(s.peer, sent, call, result)
	if !result.accepted() || call.released {
		s.close()
		return
	}
	s.renewal, s.lastSent = leaseCall{leaseState: call.leaseState}, sent
}

func (h *leaseHistory) count(counter *int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	*counter++
}
