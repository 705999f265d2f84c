package balancer

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
)

var (
	openFlows    = prometheus.NewDesc("peer_balancer_udp_flows", "UDP flows that are open, in all balancers.", nil, nil)
	flowLimit    = prometheus.NewDesc("peer_balancer_udp_flow_limit", "How many UDP flows can be open.", nil, nil)
	evictedFlows = prometheus.NewDesc("peer_balancer_udp_flows_evicted_total",
		"UDP flows that were closed for being Idle, or to make room at the Limit.", []string{"reason"}, nil)
)

type flowCollector struct{ count func() proxy.FlowCounts }

func (flowCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- openFlows
	descs <- flowLimit
	descs <- evictedFlows
}

func (c flowCollector) Collect(metrics chan<- prometheus.Metric) {
	flows := c.count()
	metrics <- prometheus.MustNewConstMetric(openFlows, prometheus.GaugeValue, float64(flows.Open))
	metrics <- prometheus.MustNewConstMetric(flowLimit, prometheus.GaugeValue, float64(flows.Limit))
	metrics <- prometheus.MustNewConstMetric(evictedFlows, prometheus.CounterValue, float64(flows.Expired), "Idle")
	metrics <- prometheus.MustNewConstMetric(evictedFlows, prometheus.CounterValue, float64(flows.Evicted), "Limit")
}
