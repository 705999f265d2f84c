package lbprovider

import (
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Metrics are registered once for a process, and shared by the Controllers of all its terms.
type Metrics struct {
	size, free, unheld *metrics.GaugeVec
	moves              *metrics.CounterVec
}

// NewMetrics registers the controller's metrics.
func NewMetrics(register func(...metrics.Registerable)) *Metrics {
	m := &Metrics{
		size: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_pool_size", Help: "The addresses that an LBProvider's pool can give out. Only the leader counts them.",
		}, []string{"provider", "family"}),
		free: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_pool_free", Help: "The addresses of an LBProvider's pool that are not in use. Only the leader counts them.",
		}, []string{"provider", "family"}),
		unheld: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_unheld_addresses", Help: "Addresses that an LBProvider should announce, and that no host has held for some seconds.",
		}, []string{"provider"}),
		moves: metrics.NewCounterVec(&metrics.CounterOpts{
			Name: "peer_apiserver_address_moves_total", Help: "The times that a Layer2 address has moved from one balancer host to another.",
		}, []string{"provider"}),
	}
	register(m.size, m.free, m.unheld, m.moves)
	return m
}

func (m *Metrics) observe(provider string, state *poolState) {
	for _, family := range []v1alpha1.IPFamily{v1alpha1.IPFamilyIPv4, v1alpha1.IPFamilyIPv6} {
		series := map[string]string{"provider": provider, "family": string(family)}
		if usage, ok := state.usage[family]; ok {
			total, _ := usage.Total.Float64()
			free, _ := usage.Free.Float64()
			m.size.With(series).Set(total)
			m.free.With(series).Set(free)
		} else {
			m.size.Delete(series)
			m.free.Delete(series)
		}
	}
	if !state.Announced {
		m.unheld.Delete(map[string]string{"provider": provider})
		return
	}
	unheld, moves := 0, 0
	for _, holding := range state.Addresses {
		if len(holding.Holders) == 0 && holding.Reason != "" {
			unheld++
		}
	}
	for _, addresses := range state.Moves {
		moves += len(addresses)
	}
	m.unheld.WithLabelValues(provider).Set(float64(unheld))
	// Adding zero starts the series, so that the first move has a rate.
	m.moves.WithLabelValues(provider).Add(float64(moves))
}

// forget removes the series of a provider that is gone, or whose term is over.
func (m *Metrics) forget(provider string) {
	series := map[string]string{"provider": provider}
	m.size.DeletePartialMatch(series)
	m.free.DeletePartialMatch(series)
	m.unheld.DeletePartialMatch(series)
	m.moves.DeletePartialMatch(series)
}
