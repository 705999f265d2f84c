package remote

import "time"

// HostHealth is what the leader's pings show of one host.
type HostHealth struct {
	URL string
	// Up means that the host passed its last ping.
	Up bool
	// CertificateExpiry is that of the last certificate with which the host was verified, or zero.
	CertificateExpiry time.Time
}

// Health returns the hosts that Watch has pinged in this term. Other replicas than the leader have none.
func (p *Provider) Health() []HostHealth {
	var hosts []HostHealth
	for _, h := range p.hosts {
		h.mu.Lock()
		health, pinged := HostHealth{URL: h.url, Up: h.reachable.Err() == nil}, h.pinged
		h.mu.Unlock()
		if expiry := h.certificateExpiry.Load(); expiry != nil {
			health.CertificateExpiry = *expiry
		}
		if pinged {
			hosts = append(hosts, health)
		}
	}
	return hosts
}
