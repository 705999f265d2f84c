package overload

import "k8s.io/component-base/metrics"

// The results of a handshake's wait.
const (
	handshakeAdmitted  = "admitted"
	handshakeAbandoned = "abandoned"
	handshakeRefused   = "refused"
)

// The kinds of heartbeat that wait for a turn.
const (
	kindLive      = "live"
	kindReturning = "returning"
)

// The reasons for a 429.
const (
	refusedForCapacity = "capacity"
	refusedForShare    = "share"
)

var (
	overloadedSeconds = metrics.NewCounter(&metrics.CounterOpts{
		Name:           "peer_apiserver_overloaded_seconds_total",
		Help:           "Time for which this replica has kept peers waiting for lack of capacity.",
		StabilityLevel: metrics.ALPHA,
	})
	heartbeatsWaiting = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Name:           "peer_apiserver_heartbeats_waiting",
		Help:           "Heartbeats that wait for their turn to write, by kind of peer: live, or returning, which includes new ones.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"kind"})
	refusals = metrics.NewCounterVec(&metrics.CounterOpts{
		Name:           "peer_apiserver_overload_refusals_total",
		Help:           "Heartbeats, and other requests of peers, that were refused, by reason: the replica's capacity or the caller's share.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"reason"})
	handshakesWaiting = metrics.NewGauge(&metrics.GaugeOpts{
		Name:           "peer_apiserver_handshakes_waiting",
		Help:           "Connections that wait for spare CPU before their TLS handshake.",
		StabilityLevel: metrics.ALPHA,
	})
	handshakes = metrics.NewCounterVec(&metrics.CounterOpts{
		Name:           "peer_apiserver_handshakes_total",
		Help:           "TLS handshakes that clients asked for, by result: admitted, abandoned while waiting, or refused for lack of room.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"result"})
)

// RegisterMetrics registers the metrics of this package.
func RegisterMetrics(register func(...metrics.Registerable)) {
	register(overloadedSeconds, heartbeatsWaiting, refusals, handshakesWaiting, handshakes)
	heartbeatsWaiting.WithLabelValues(kindLive)
	heartbeatsWaiting.WithLabelValues(kindReturning)
	refusals.WithLabelValues(refusedForCapacity)
	refusals.WithLabelValues(refusedForShare)
	for _, result := range []string{handshakeAdmitted, handshakeAbandoned, handshakeRefused} {
		handshakes.WithLabelValues(result)
	}
}
