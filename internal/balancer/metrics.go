package balancer

// This file serves --metrics-address.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/singleflight"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// observeTimeout is half of Prometheus' default scrape timeout, so that a hung data plane still gives a scrape.
	observeTimeout = 5 * time.Second
	// maxScrapes bounds the work that callers, who are not authenticated, can give the engine at once.
	maxScrapes = 4
)

var (
	openConnections  = backendDesc("open_connections", "Connections to the backend that are open.")
	totalConnections = backendDesc("connections_total", "Connections that were sent to the backend.")
	connectionErrors = backendDesc("connection_errors_total", "Connections to the backend that could not be opened.")
	sentBytes        = backendDesc("sent_bytes_total", "Bytes sent to the backend.")
	receivedBytes    = backendDesc("received_bytes_total", "Bytes received from the backend.")
	checkVerdict     = backendDesc("check", "1, with the health check's verdict as a label: Passing, Failing, Pending or Unchecked.", "verdict")

	dataPlaneUp = prometheus.NewDesc("peer_balancer_data_plane_up", "0 if HAProxy or the proxy did not answer this scrape, which then lacks backends.", nil, nil)
)

// backendDesc describes a metric with a series for each port and target. A sum over those would
// fall when one of them goes, and Prometheus would take that for a restart of the whole counter.
func backendDesc(name, help string, moreLabels ...string) *prometheus.Desc {
	return prometheus.NewDesc("peer_balancer_backend_"+name, help, append([]string{"namespace", "name", "port", "protocol", "backend", "target"}, moreLabels...), nil)
}

// serveMonitoring serves /metrics and /healthz until ctx ends. credentials are those of --cert-dir, or nil.
func serveMonitoring(ctx context.Context, listener net.Listener, plane hostlb.Provider, credentials *protocol.Credentials, more ...prometheus.Collector) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(more...)
	registry.MustRegister(backendCollector{plane}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if credentials != nil {
		registry.MustRegister(prometheus.NewGaugeFunc(
			prometheus.GaugeOpts{Name: "peer_balancer_certificate_expiry_timestamp_seconds", Help: "When tls.crt expires, in seconds since 1970."},
			func() float64 { return float64(credentials.Certificate().NotAfter.Unix()) }))
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	var healthChecks singleflight.Group
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		// Ask about every balancer: a driver answers for a parked one without its data plane.
		if _, err, _ := healthChecks.Do("", func() (any, error) { return observeAll(ctx, plane) }); err != nil {
			http.Error(w, "the data plane does not answer: "+err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	server := &http.Server{
		Handler: mux, ErrorLog: klog.NewStandardLogger("INFO"),
		ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		klog.FromContext(ctx).Error(err, "Stopped serving metrics")
	}
}

// seriesLabels are the values of backendDesc's labels.
type seriesLabels [6]string

// observeAll returns what the data plane sees of every server, or what it had told before it failed.
// The engine takes the balancers one at a time, so changes do not wait for all of them.
func observeAll(ctx context.Context, plane hostlb.Provider) (map[seriesLabels]hostlb.Observation, error) {
	ctx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	all := map[seriesLabels]hostlb.Observation{}
	refs, err := plane.List(ctx)
	for _, ref := range refs {
		servers, err := plane.Observe(ctx, ref.ID)
		if err != nil && !errors.Is(err, provider.ErrNotFound) {
			return all, err
		}
		for _, s := range servers {
			// Balancers of two installations can have the same labels, and a repeated series would fail the scrape.
			labels := seriesLabels{ref.Namespace, ref.Name, strconv.Itoa(int(s.Listener)), string(s.Protocol), s.Backend, s.Target.String()}
			all[labels] = addObservations(all[labels], s)
		}
	}
	return all, err
}

// backendCollector asks the data plane at each scrape, so no series outlives its binding or backend.
type backendCollector struct{ plane hostlb.Provider }

func (backendCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{openConnections, totalConnections, connectionErrors, sentBytes, receivedBytes, checkVerdict, dataPlaneUp} {
		descs <- desc
	}
}

func (c backendCollector) Collect(metrics chan<- prometheus.Metric) {
	servers, err := observeAll(context.Background(), c.plane)
	up := 1.0
	if err != nil {
		up = 0
	}
	metrics <- prometheus.MustNewConstMetric(dataPlaneUp, prometheus.GaugeValue, up)
	for labels, s := range servers {
		metrics <- prometheus.MustNewConstMetric(openConnections, prometheus.GaugeValue, float64(s.Open), labels[:]...)
		metrics <- prometheus.MustNewConstMetric(totalConnections, prometheus.CounterValue, float64(s.Connections), labels[:]...)
		metrics <- prometheus.MustNewConstMetric(connectionErrors, prometheus.CounterValue, float64(s.Errors), labels[:]...)
		metrics <- prometheus.MustNewConstMetric(sentBytes, prometheus.CounterValue, float64(s.BytesSent), labels[:]...)
		metrics <- prometheus.MustNewConstMetric(receivedBytes, prometheus.CounterValue, float64(s.BytesReceived), labels[:]...)
		if s.Check != "" {
			metrics <- prometheus.MustNewConstMetric(checkVerdict, prometheus.GaugeValue, 1, append(labels[:], string(s.Check))...)
		}
	}
}

func addObservations(a, b hostlb.Observation) hostlb.Observation {
	return hostlb.Observation{Check: cmp.Or(a.Check, b.Check), Open: a.Open + b.Open, Totals: hostlb.Totals{
		Connections: a.Connections + b.Connections, Errors: a.Errors + b.Errors,
		BytesSent: a.BytesSent + b.BytesSent, BytesReceived: a.BytesReceived + b.BytesReceived,
	}}
}
