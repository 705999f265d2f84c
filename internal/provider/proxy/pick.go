package proxy

import (
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// pick chooses among the servers not yet tried for a connection. The caller must have locked p.mu.
func (p *pool) pick(port uint16, client netip.Addr, tried []*server) *server {
	servers, spec := p.ready[port], p.spec.Load()
	failingOpen := spec.FailsOpen() && !slices.ContainsFunc(servers, func(s *server) bool { return s.health.admits() })
	usable := func(s *server) bool { return (failingOpen || s.health.admits()) && !slices.Contains(tried, s) }
	if p.sticky != nil {
		if name, ok := p.sticky.Get(client); ok {
			if i := slices.IndexFunc(servers, func(s *server) bool { return s.Backend == name.(string) && usable(s) }); i >= 0 {
				return servers[i]
			}
		}
	}
	choose := roundRobin
	if spec.Algorithm == v1alpha1.AlgorithmLeastConnections {
		choose = leastConnections
	}
	s := choose(servers, usable)
	if s != nil && p.sticky != nil {
		p.sticky.Add(client, s.Backend)
	}
	return s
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
