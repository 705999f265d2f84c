// Package monitoring has the server's metrics that are read at each scrape: when certificates
// expire, whether balancer hosts answer, where replicas differ, and how many UDP flows there are.
package monitoring

import (
	"slices"
	"time"

	genericapiserver "k8s.io/apiserver/pkg/server"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/server/credentials"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// Sources are what the metrics are read from.
type Sources struct {
	CAs      pki.Set
	Listener *genericapiserver.SecureServingInfo
	// ReplicaCredentialFile has the certificate that other replicas and balancer hosts are shown.
	ReplicaCredentialFile string
	Providers             *providerconfig.Set
	// Replicas must not block.
	Replicas func() []peering.ServerReplica
}

type collector struct {
	metrics.BaseStableCollector
	Sources
	expiry, hostUp, hostExpiry, differs *metrics.Desc
	flows, flowLimit, evictedFlows      *metrics.Desc
}

// NewCollector returns the metrics, for a registry's CustomRegister.
func NewCollector(sources Sources) metrics.StableCollector {
	desc := func(name, help string, labels ...string) *metrics.Desc {
		return metrics.NewDesc(name, help, labels, nil, metrics.ALPHA, "")
	}
	return &collector{
		Sources: sources,
		expiry: desc("peer_apiserver_certificate_expiry_timestamp_seconds",
			"When each of this replica's certificates and CAs expires, in seconds since 1970.", "certificate"),
		differs: desc("peer_apiserver_replica_differs",
			"1 for each setting in which a running replica differs from most others.", "replica", "setting"),
		hostUp: desc("peer_apiserver_balancer_host_up",
			"1 if a balancer host passed its last ping, and 0 if not. Only the leader pings.", "provider", "host"),
		hostExpiry: desc("peer_apiserver_balancer_host_certificate_expiry_timestamp_seconds",
			"When the certificate that a balancer host last showed the leader expires, in seconds since 1970.", "provider", "host"),
		flows:     desc("peer_apiserver_udp_flows", "UDP flows that are open in a proxy or haproxy provider of this replica.", "provider"),
		flowLimit: desc("peer_apiserver_udp_flow_limit", "How many UDP flows such a provider can have open.", "provider"),
		evictedFlows: desc("peer_apiserver_udp_flows_evicted_total",
			"UDP flows that were closed for being Idle, or to make room at the Limit.", "provider", "reason"),
	}
}

func (c *collector) DescribeWithStability(descs chan<- *metrics.Desc) {
	descs <- c.expiry
	descs <- c.hostUp
	descs <- c.hostExpiry
	descs <- c.differs
	descs <- c.flows
	descs <- c.flowLimit
	descs <- c.evictedFlows
}

func (c *collector) CollectWithStability(out chan<- metrics.Metric) {
	for name, expiry := range c.certificateExpiries() {
		out <- metrics.NewLazyConstMetric(c.expiry, metrics.GaugeValue, float64(expiry.Unix()), name)
	}
	for _, replica := range c.Replicas() {
		for _, setting := range replica.Status.Differences {
			out <- metrics.NewLazyConstMetric(c.differs, metrics.GaugeValue, 1, replica.Name, setting)
		}
	}
	for name, p := range c.Providers.ByName {
		if counter, ok := p.Provider.(proxy.FlowCounter); ok {
			flows := counter.Flows()
			out <- metrics.NewLazyConstMetric(c.flows, metrics.GaugeValue, float64(flows.Open), name)
			out <- metrics.NewLazyConstMetric(c.flowLimit, metrics.GaugeValue, float64(flows.Limit), name)
			out <- metrics.NewLazyConstMetric(c.evictedFlows, metrics.CounterValue, float64(flows.Expired), name, "Idle")
			out <- metrics.NewLazyConstMetric(c.evictedFlows, metrics.CounterValue, float64(flows.Evicted), name, "Limit")
		}
	}
	for name, p := range c.Providers.Remotes() {
		for _, host := range p.Health() {
			up := 0.0
			if host.Up {
				up = 1
			}
			out <- metrics.NewLazyConstMetric(c.hostUp, metrics.GaugeValue, up, name, host.Name)
			if !host.CertificateExpiry.IsZero() {
				out <- metrics.NewLazyConstMetric(c.hostExpiry, metrics.GaugeValue, float64(host.CertificateExpiry.Unix()), name, host.Name)
			}
		}
	}
}

// certificateExpiries returns the earliest expiry for each value of the label "certificate".
func (c *collector) certificateExpiries() map[string]time.Time {
	expiries := map[string]time.Time{}
	add := func(name string, pem []byte) {
		if chain, err := certutil.ParseCertsPEM(pem); err == nil && (expiries[name].IsZero() || chain[0].NotAfter.Before(expiries[name])) {
			expiries[name] = chain[0].NotAfter
		}
	}
	for role, ca := range c.CAs {
		add(string(role)+"-ca", ca.Cert)
	}
	// Ask the listener and not its files, which it ignores while they are unusable.
	serving, _ := c.Listener.Cert.CurrentCertKeyContent()
	add("serving", serving)
	for _, sni := range c.Listener.SNICerts {
		name := "sni"
		if slices.Contains(sni.SNINames(), genericapiserver.LoopbackClientServerNameOverride) {
			name = "loopback"
		} else if slices.Contains(sni.SNINames(), credentials.ReplicaServerName) {
			name = "replica"
		} else if slices.Contains(sni.SNINames(), join.ServerName) {
			name = "machines"
		}
		pem, _ := sni.CurrentCertKeyContent()
		add(name, pem)
	}
	if pem, err := pki.CertificatesIn(c.ReplicaCredentialFile); err == nil {
		add("replica", pem)
	}
	return expiries
}
