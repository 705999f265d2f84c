package proxy

import (
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// eligibility says which of one port's ready servers get new connections.
type eligibility struct{ failingOpen, usesStandbys bool }

// eligibility holds until the next change of a server or a verdict. The caller must have locked p.mu.
func (p *pool) eligibility(port uint16) eligibility {
	none := !slices.ContainsFunc(p.ready[port], func(s *server) bool { return !s.Standby && s.health.admits() })
	return eligibility{failingOpen: none && p.spec.Load().FailsOpen(), usesStandbys: none}
}

func (e eligibility) has(s *server) bool {
	return e.failingOpen || s.health.admits() && (e.usesStandbys || !s.Standby)
}

// isFull reports whether a server has as many connections as it may. The caller must have locked p.mu.
func (p *pool) isFull(s *server) bool {
	limit := p.spec.Load().MaxConnectionsPerBackend
	return limit != nil && s.connections >= int(*limit)
}

// pick chooses among the eligible servers that the client has not tried. If it returns
// none, full says that the client would have one but for the limit. The caller must have locked p.mu.
func (p *pool) pick(r *request, eligible eligibility) (_ *server, full bool) {
	servers, spec, client := p.ready[r.port], p.spec.Load(), r.source
	wanted := func(s *server) bool { return eligible.has(s) && !slices.Contains(r.tried, s) }
	if p.sticky != nil {
		if name, ok := p.sticky.Get(client); ok {
			if i := slices.IndexFunc(servers, func(s *server) bool { return s.Backend == name.(string) && wanted(s) }); i >= 0 && p.isFull(servers[i]) {
				return nil, true
			} else if i >= 0 {
				return servers[i], false
			}
		}
	}
	usable := func(s *server) bool { return wanted(s) && !p.isFull(s) }
	var s *server
	if spec.Algorithm == v1alpha1.AlgorithmLeastConnections {
		s = leastConnections(servers, usable)
	} else {
		s = roundRobin(servers, usable)
	}
	if s == nil {
		return nil, slices.ContainsFunc(servers, wanted)
	}
	if p.sticky != nil {
		p.sticky.Add(client, s.Backend)
	}
	return s, false
}

// roundRobin is smooth weighted round robin: a heavy server's turns are spread out,
// and the order carries on across changes of membership.
func roundRobin(servers []*server, usable func(*server) bool) *server {
	var best *server
	total := 0
	for _, s := range servers {
		if !usable(s) {
			continue
		}
		s.credit += s.weight
		total += s.weight
		if best == nil || s.credit > best.credit {
			best = s
		}
	}
	if best != nil {
		best.credit -= total
	}
	return best
}

// leastConnections breaks ties by round robin, or short connections would all go to one server.
func leastConnections(servers []*server, usable func(*server) bool) *server {
	var least *server
	for _, s := range servers {
		if usable(s) && (least == nil || s.connections*least.weight < least.connections*s.weight) {
			least = s
		}
	}
	if least == nil {
		return nil
	}
	return roundRobin(servers, func(s *server) bool {
		return s.connections*least.weight == least.connections*s.weight && usable(s)
	})
}
