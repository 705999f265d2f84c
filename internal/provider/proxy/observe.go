package proxy

import (
	"sync/atomic"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// totals is a server's hostlb.Totals, which its connections add to without the pool's lock.
type totals struct {
	connections, errors, bytesSent, bytesReceived atomic.Uint64
}

func (d *driver) Observe(desired *hostlb.Balancer) ([]hostlb.Observation, error) {
	if b := d.running[desired.ID]; b != nil {
		return b.pool.observe(), nil
	}
	// A parked balancer runs no checks.
	check := v1alpha1.CheckUnchecked
	if desired.Spec.HealthCheck != nil {
		check = v1alpha1.CheckPending
	}
	var all []hostlb.Observation
	for _, s := range desired.Servers {
		all = append(all, hostlb.Observation{ServerID: s.ServerID, Check: check})
	}
	return all, nil
}

func (d *driver) Connected(desired *hostlb.Balancer) ([]string, error) {
	if b := d.running[desired.ID]; b != nil {
		return b.pool.connected(), nil
	}
	return nil, nil
}

func (p *pool) connected() (names []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.servers {
		if s.connections > 0 {
			names = append(names, s.Backend)
		}
	}
	return names
}

func (p *pool) observe() []hostlb.Observation {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := make([]hostlb.Observation, 0, len(p.servers))
	for _, s := range p.servers {
		all = append(all, hostlb.Observation{
			ServerID: s.ServerID, Check: s.health.CheckVerdict, Message: s.health.message, Open: int32(s.connections),
			Totals: hostlb.Totals{
				Connections: s.totals.connections.Load(), Errors: s.totals.errors.Load(),
				BytesSent: s.totals.bytesSent.Load(), BytesReceived: s.totals.bytesReceived.Load(),
			},
		})
	}
	return all
}
