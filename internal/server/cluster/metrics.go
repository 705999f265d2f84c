package cluster

import "k8s.io/component-base/metrics"

var (
	votersGauge = metrics.NewGauge(&metrics.GaugeOpts{
		Name: "peer_apiserver_etcd_voters", Help: "Members of the embedded etcd that have a vote.",
	})
	healthyVotersGauge = metrics.NewGauge(&metrics.GaugeOpts{
		Name: "peer_apiserver_etcd_healthy_voters", Help: "Voting members of the embedded etcd that this replica finds healthy.",
	})
)

// RegisterMetrics is only for a server that has an embedded etcd.
func RegisterMetrics(register func(...metrics.Registerable)) {
	register(votersGauge, healthyVotersGauge)
}
