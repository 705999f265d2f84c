package peerproxy

import "k8s.io/component-base/metrics"

// The values of the label "reason".
const (
	reasonLookup      = "lookup"
	reasonNoReplica   = "no_replica"
	reasonDial        = "dial"
	reasonRefused     = "refused"
	reasonInterrupted = "interrupted"
)

type proxyMetrics struct{ requests, errors *metrics.CounterVec }

func newMetrics() proxyMetrics {
	return proxyMetrics{
		requests: metrics.NewCounterVec(&metrics.CounterOpts{
			Name:           "peer_apiserver_rerouted_requests_total",
			Help:           "Requests that another replica answered for this one, by HTTP status code.",
			StabilityLevel: metrics.ALPHA,
		}, []string{"code"}),
		errors: metrics.NewCounterVec(&metrics.CounterOpts{
			Name:           "peer_apiserver_reroute_errors_total",
			Help:           "Failed attempts to use another replica, by reason: lookup, no_replica, dial, refused or interrupted.",
			StabilityLevel: metrics.ALPHA,
		}, []string{"reason"}),
	}
}

// RegisterMetrics makes the Proxy count rerouted requests and errors. Call it
// before the server runs, usually with legacyregistry.MustRegister.
func (p *Proxy) RegisterMetrics(register func(...metrics.Registerable)) {
	register(p.metrics.requests, p.metrics.errors)
	// A counter that first appears at 1 has no rate, so its first error would go unseen.
	for _, reason := range []string{reasonLookup, reasonNoReplica, reasonDial, reasonRefused, reasonInterrupted} {
		p.metrics.errors.WithLabelValues(reason)
	}
}
