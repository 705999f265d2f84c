package proxy

// This file has what a pool does only for UDP.

import (
	"slices"
	"time"
)

// avoidFor is how long new flows avoid a server that has refused a datagram. It
// would otherwise have the fewest flows, and keep the clients that have affinity to it.
const avoidFor = 2 * time.Second

// acquireForFlow is acquire without a wait, which would hold up all clients of the socket. It reports whether there is a server.
func (p *pool) acquireForFlow(r *request) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	r.ignoresPending, r.tried = true, p.avoided
	if p.settle(r); r.server == nil {
		r.tried = nil
		p.settle(r)
	}
	return r.server != nil
}

// avoid counts a failure to reach a server, and keeps new flows from it for a while if there is another.
func (p *pool) avoid(s *server) {
	s.totals.errors.Add(1)
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.Contains(p.avoided, s) {
		return
	}
	p.avoided = append(p.avoided, s)
	time.AfterFunc(avoidFor, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.avoided = slices.DeleteFunc(p.avoided, func(other *server) bool { return other == s })
	})
}

// moveFlows takes the flows from each server that gets no new ones. Unlike a connection,
// a flow has no end to wait for. The caller must have locked p.mu.
func (p *pool) moveFlows() {
	eligible := make(map[uint16]eligibility, len(p.ready))
	for port := range p.ready {
		eligible[port] = p.eligibility(port)
	}
	for _, s := range p.servers {
		if s.weight == 0 || !eligible[s.Listener].has(s) {
			s.cut()
		}
	}
}
