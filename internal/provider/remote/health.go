package remote

import (
	"context"
	"fmt"
	"time"
)

// HostHealth is what the leader's calls show of one host.
type HostHealth struct {
	// Name is that of a joined host, or else its URL.
	Name string
	// Up means that the host passed its last ping.
	Up bool
	// Problem says why the host is not up. If it is up, it says what fails there, if anything does.
	Problem string
	// CertificateExpiry is that of the last certificate with which the host was verified, or zero.
	// It is zero for a joined host, whose certificate is always about to expire, and renews itself.
	CertificateExpiry time.Time
}

// Health returns the hosts that Watch has pinged in this term. Other replicas than the leader have none.
func (p *Provider) Health() []HostHealth {
	p.mu.Lock()
	defer p.mu.Unlock()
	var hosts []HostHealth
	for _, h := range p.hosts {
		if health, pinged := h.health(); pinged {
			hosts = append(hosts, health)
		}
	}
	for _, name := range p.surplus {
		hosts = append(hosts, HostHealth{Name: name, Problem: fmt.Sprintf("it is not used, because a provider has at most %d hosts", maxHosts)})
	}
	return hosts
}

// OnHealthChange sets a function that Watch calls, at most a ping later, when a host's Up or
// Problem has changed. It must not block.
func (p *Provider) OnHealthChange(changed func()) { p.healthWatcher.Store(&changed) }

func (p *Provider) healthChanged() {
	if changed := p.healthWatcher.Load(); changed != nil {
		(*changed)()
	}
}

func (h *balancerHost) health() (_ HostHealth, pinged bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	health := HostHealth{Name: h.name, Up: h.reachable.Err() == nil}
	if cert := h.certificate.Load(); cert != nil && h.serverName == "" {
		health.CertificateExpiry = cert.NotAfter
	}
	if health.Up {
		health.Problem = h.firstProblem()
	} else {
		health.Problem = context.Cause(h.reachable).Error()
	}
	return health, h.pinged
}

// firstProblem describes one balancer that fails on this host, and always the same. The caller holds h.mu.
func (h *balancerHost) firstProblem() (first string) {
	for _, q := range h.queues {
		problem := q.result.status.Degraded
		// A spec that no host has accepted is the binding's problem, and not this host's.
		if q.result.err != nil && q.applied < q.promised {
			problem = q.result.err.Error()
		}
		// A result from before the host came back is about to be replaced.
		if problem == "" || q.resultTime.Before(h.reconnected) {
			continue
		}
		if problem = fmt.Sprintf("binding %s: %s", keyOf(q.ref), problem); first == "" || problem < first {
			first = problem
		}
	}
	return first
}
