package binding

import (
	"errors"
	"time"

	"k8s.io/component-base/metrics"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// bindingStates are the values of metricState.
var bindingStates = []string{"programmed", "degraded", "pending", "failing", "stalled"}

// Metrics are registered once for a process, and shared by the Controllers of all its terms.
type Metrics struct {
	bindings, orphans    *metrics.GaugeVec
	calls                *metrics.CounterVec
	latency, propagation *metrics.HistogramVec
}

// NewMetrics registers the controller's metrics, with series at zero for the named providers.
func NewMetrics(register func(...metrics.Registerable), providers []string) *Metrics {
	buckets := []float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
	m := &Metrics{
		bindings: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_bindings",
			Help: "LBBindings by state: programmed, degraded, pending, failing or stalled. Only the leader counts them.",
		}, []string{"state"}),
		orphans: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_orphaned_balancers",
			Help: "Balancers that have no binding, for the providers that can list theirs.",
		}, []string{"provider"}),
		calls: metrics.NewCounterVec(&metrics.CounterOpts{
			Name: "peer_apiserver_provider_calls_total",
			Help: "Calls to providers, by result: success, pending, refused or error.",
		}, []string{"provider", "call", "result"}),
		latency: metrics.NewHistogramVec(&metrics.HistogramOpts{
			Name: "peer_apiserver_provider_call_duration_seconds", Buckets: buckets,
			Help: "How long calls to providers took.",
		}, []string{"provider", "call"}),
		propagation: metrics.NewHistogramVec(&metrics.HistogramOpts{
			Name: "peer_apiserver_propagation_duration_seconds", Buckets: buckets,
			Help: "Time from the leader seeing a change to a peer or Node until a provider has applied it.",
		}, []string{"provider"}),
	}
	register(m.bindings, m.orphans, m.calls, m.latency, m.propagation)
	m.Reset()
	// A counter that first appears at 1 has no rate, so its first error would go unseen.
	for _, name := range providers {
		m.calls.WithLabelValues(name, "ensure", "error")
		m.propagation.WithLabelValues(name)
	}
	return m
}

// Reset zeroes the gauges. Call it between terms, once the informers have stopped.
func (m *Metrics) Reset() {
	m.orphans.Reset()
	for _, state := range bindingStates {
		m.bindings.WithLabelValues(state).Set(0)
	}
}

func (m *Metrics) observeCall(name string, verb providerconfig.Verb, err error, took time.Duration) {
	result, optional := "error", verb == providerconfig.List || verb == providerconfig.Connected
	switch {
	case verb == providerconfig.Check:
		// It does no I/O, so it is not counted.
		return
	case isPending(err):
		result = "pending"
	case isRefusal(err):
		result = "refused"
	case err == nil || errors.Is(err, provider.ErrNotFound) || optional && errors.Is(err, errors.ErrUnsupported):
		result = "success"
	}
	m.calls.WithLabelValues(name, string(verb), result).Inc()
	m.latency.WithLabelValues(name, string(verb)).Observe(took.Seconds())
}

// moveBinding moves a binding between the states that it is counted in. A nil outcome is in none.
func (m *Metrics) moveBinding(from, to *outcome) {
	was, is := from.metricState(), to.metricState()
	if was != is && was != "" {
		m.bindings.WithLabelValues(was).Dec()
	}
	if was != is && is != "" {
		m.bindings.WithLabelValues(is).Inc()
	}
}

func (o *outcome) metricState() string {
	switch {
	case o == nil:
		return ""
	case o.failure != nil && !isPending(o.failure):
		return "failing"
	case o.refusal != nil:
		return "stalled"
	case o.deleting || o.applied == nil || !o.current:
		return "pending"
	}
	if reason, _ := degraded(o.applied); reason != "" {
		return "degraded"
	}
	return "programmed"
}
