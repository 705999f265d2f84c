package server

import (
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/workqueue" // Named queues report through it.
)

// registerMetrics adds to what /metrics serves. It can fail only for a second
// server in one process, as in tests, whose metrics then go unserved.
func registerMetrics(collectors ...metrics.Registerable) {
	for _, collector := range collectors {
		_ = legacyregistry.Register(collector)
	}
}

func newLeaderGauge() *metrics.Gauge {
	gauge := metrics.NewGauge(&metrics.GaugeOpts{Name: "peer_apiserver_leader", Help: "1 on the replica that runs the control loops, and 0 on the others."})
	registerMetrics(gauge)
	return gauge
}
