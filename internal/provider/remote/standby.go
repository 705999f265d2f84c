package remote

import (
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// withoutIdleStandbys returns the backends for a host that may not know what a standby is, and would
// send it a share of the traffic. While another backend is Ready, each standby has weight 0.
func withoutIdleStandbys(backends []provider.Backend) []provider.Backend {
	anyActive := slices.ContainsFunc(backends, func(b provider.Backend) bool {
		return !b.Standby && b.State == provider.BackendReady && b.Weight > 0
	})
	backends = slices.Clone(backends)
	for i := range backends {
		if b := &backends[i]; b.Standby && anyActive {
			b.Weight = 0
		}
		backends[i].Standby = false
	}
	return backends
}
