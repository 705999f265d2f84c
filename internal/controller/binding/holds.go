package binding

import (
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// holds tracks the peers that a balancer may be sending to or connected to, which
// can be more than its binding selects.
type holds struct {
	// peers has, for each, when the provider took it out of service: zero while it may be in.
	peers map[string]time.Time
	// offered is the last slice passed to offer.
	offered []provider.Backend

	// inherited means that an earlier leader programmed the balancer, so peers is incomplete.
	inherited bool
	// knownDraining is how many backends that leader last reported as draining. If
	// this term starts with no more, resumed says that it had applied their drains.
	knownDraining int32
	resumed       bool
	// settled means that a first attempt is over, whether it worked or not.
	settled bool
	// firstApplied is when the provider first took a plan of this term whole.
	firstApplied time.Time

	// connected is the provider's last answer on connections, asked for at askedAt.
	connected []string
	askedAt   time.Time
}

// offer notes that the provider is about to be given the backends.
func (h *holds) offer(backends []provider.Backend) {
	if len(backends) == 0 || len(backends) == len(h.offered) && &backends[0] == &h.offered[0] {
		return
	}
	if h.peers == nil {
		h.peers = map[string]time.Time{}
	}
	h.offered = backends
	for i := range backends {
		if backends[i].State == provider.BackendReady {
			h.peers[backends[i].Name] = time.Time{}
		}
	}
}

// confirm notes that the provider has taken a plan, and returns the peers that it took out of service.
func (h *holds) confirm(taken *held, now time.Time) (left []string) {
	h.settled = true
	if taken.adopted {
		h.inherited = true
		return nil
	}
	if h.firstApplied.IsZero() {
		h.firstApplied = now
		h.resumed = h.knownDraining > 0 && taken.counts().Draining <= h.knownDraining
	}
	for name, since := range h.peers {
		switch i, listed := indexOf(taken.backends, name); {
		case listed && taken.backends[i].State == provider.BackendReady:
		case since.IsZero():
			h.peers[name] = now
			h.offered = nil
			left = append(left, name)
		case now.Sub(since) > taken.spec.DrainTimeout():
			delete(h.peers, name)
		}
	}
	return left
}

// clear is for a balancer that does not exist, or is no longer ours.
func (h *holds) clear() { *h = holds{settled: true} }

// hold is how far one balancer is with draining one peer.
type hold struct {
	// serving means that the balancer may still send the peer new connections.
	serving bool
	// from is when the balancer stopped that, and until when connections time out.
	// Both are zero if it has none to the peer.
	from, until time.Time
	// doubtful means that the peer is not known to have been behind the balancer at all.
	doubtful bool
}

// of returns the hold on a peer whose drain began at start, and which the binding selects or not.
func (h *holds) of(peer string, selected bool, start time.Time, timeout time.Duration) hold {
	since, tracked := h.peers[peer]
	switch {
	case tracked && since.IsZero():
		return hold{serving: true}
	case tracked:
		return hold{from: since, until: since.Add(timeout)}
	case !h.inherited:
		return hold{}
	case h.firstApplied.IsZero() && (selected || !h.settled):
		// A binding that is stuck holds up only the drains of the peers that it selects.
		return hold{serving: true}
	case h.firstApplied.IsZero():
		return hold{}
	}
	// An earlier leader may have had the peer in service. If it applied the drain, the
	// time counts from what is stored, so that a change of leader does not start it again.
	if !h.resumed || h.firstApplied.Before(start) {
		start = h.firstApplied
	}
	return hold{from: h.firstApplied, until: start.Add(timeout), doubtful: !selected}
}
