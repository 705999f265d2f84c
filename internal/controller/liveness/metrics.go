package liveness

import (
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Metrics are registered once per process, and shared by the Controllers of all its terms.
type Metrics struct {
	peers    *metrics.GaugeVec
	expiries *metrics.Counter
	held     *metrics.Gauge
}

// NewMetrics registers the controller's metrics.
func NewMetrics(register func(...metrics.Registerable)) *Metrics {
	m := &Metrics{
		peers: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_peers",
			Help: "PeerEndpoints by the reason of their Ready condition. Only the leader counts them.",
		}, []string{"state"}),
		expiries: metrics.NewCounter(&metrics.CounterOpts{
			Name: "peer_apiserver_lease_expiries_total",
			Help: "Leases that this replica, as leader, found expired.",
		}),
		held: metrics.NewGauge(&metrics.GaugeOpts{
			Name: "peer_apiserver_lease_expiries_held",
			Help: "Leases that have lapsed, but that the leader has not expired because the silence may be the server's fault.",
		}),
	}
	register(m.peers, m.expiries, m.held)
	m.Reset()
	return m
}

// Reset zeroes the gauges. Call it between terms, once the informer has stopped.
func (m *Metrics) Reset() {
	m.held.Set(0)
	for _, state := range []string{
		v1alpha1.ReasonReady, v1alpha1.ReasonReleased, v1alpha1.ReasonDraining, v1alpha1.ReasonInstanceGone,
		v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonPending, v1alpha1.ReasonNotReady, v1alpha1.ReasonUnreachable,
		v1alpha1.ReasonFlapping,
	} {
		m.peers.WithLabelValues(state).Set(0)
	}
}

// countPeer uses the reason as a label. That has few values, because only the server sets the Ready
// condition.
func (m *Metrics) countPeer(peer *v1alpha1.PeerEndpoint, delta float64) {
	if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		m.peers.WithLabelValues(ready.Reason).Add(delta)
	}
}
