package balancer

import "github.com/prometheus/client_golang/prometheus"

var (
	addressHeld = prometheus.NewDesc("peer_balancer_address_held", "1 if this host holds the floating address, and 0 if it stands by or cannot hold it.", []string{"address"}, nil)
	takeovers   = prometheus.NewDesc("peer_balancer_address_takeovers_total", "Floating addresses that this host has taken.", nil, nil)
	rejected    = prometheus.NewDesc("peer_balancer_heartbeats_rejected_total",
		"Heartbeats from other hosts that were malformed, forged or not recent. Each restart or partition causes a few.", nil, nil)
)

// Describe implements prometheus.Collector.
func (*addresses) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{addressHeld, takeovers, rejected} {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (a *addresses) Collect(metrics chan<- prometheus.Metric) {
	metrics <- prometheus.MustNewConstMetric(takeovers, prometheus.CounterValue, float64(a.announcer.Takeovers.Load()))
	metrics <- prometheus.MustNewConstMetric(rejected, prometheus.CounterValue, float64(a.announcer.Rejected.Load()))
	if report, _ := a.announcer.Report(); report != nil {
		for _, r := range report.Addresses {
			var held float64
			if r.Held {
				held = 1
			}
			metrics <- prometheus.MustNewConstMetric(addressHeld, prometheus.GaugeValue, held, r.IP.String())
		}
	}
}
