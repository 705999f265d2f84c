package overload

import "k8s.io/component-base/metrics"

// The results of a handshake's wait.
const (
	handshakeAdmitted  = "admitted"
	handshakeAbandoned = "abandoned"
	handshakeRefused   = "refused"
)

var (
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
	register(handshakesWaiting, handshakes)
	for _, result := range []string{handshakeAdmitted, handshakeAbandoned, handshakeRefused} {
		handshakes.WithLabelValues(result)
	}
}
