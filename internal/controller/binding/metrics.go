package binding

import (
	"errors"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/metrics"
	"k8s.io/utils/ptr"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// bindingStates are the values of metricState.
var bindingStates = []string{"programmed", "degraded", "pending", "failing", "stalled"}

// Metrics are registered once for a process, and shared by the Controllers of all its terms.
type Metrics struct {
	bindings, backends, orphans *metrics.GaugeVec
	calls                       *metrics.CounterVec
	latency, propagation        *metrics.HistogramVec
}

// NewMetrics registers the controller's metrics, with series at zero for the named providers.
func NewMetrics(register func(...metrics.Registerable), providers []string) *Metrics {
	buckets := []float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
	m := &Metrics{
		bindings: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_bindings",
			Help: "LBBindings by state: programmed, degraded, pending, failing or stalled. Only the leader counts them.",
		}, []string{"state"}),
		backends: metrics.NewGaugeVec(&metrics.GaugeOpts{
			Name: "peer_apiserver_binding_backends",
			Help: "An LBBinding's backends by state: ready, failing, draining or not_ready. Only the leader counts them.",
		}, []string{"namespace", "name", "state"}),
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
	register(m.bindings, m.backends, m.orphans, m.calls, m.latency, m.propagation)
	m.Reset()
	for _, name := range providers {
		m.addProvider(name)
	}
	return m
}

// addProvider starts a provider's series at zero. A counter that first appears at 1 has no rate, so its first error would go unseen.
func (m *Metrics) addProvider(name string) {
	m.calls.WithLabelValues(name, "ensure", "error")
	m.propagation.WithLabelValues(name)
}

// forgetProvider removes the series of a provider that is gone.
func (m *Metrics) forgetProvider(name string) {
	series := map[string]string{"provider": name}
	m.calls.DeletePartialMatch(series)
	m.latency.DeletePartialMatch(series)
	m.propagation.DeletePartialMatch(series)
}

// Reset zeroes the gauges. Call it between terms, once the informers have stopped.
func (m *Metrics) Reset() {
	m.backends.Reset()
	m.orphans.Reset()
	for _, state := range bindingStates {
		m.bindings.WithLabelValues(state).Set(0)
	}
}

func (m *Metrics) observeCall(name string, verb providerconfig.Verb, err error, took time.Duration) {
	result, optional := "error", verb == providerconfig.List || verb == providerconfig.Connected || verb == providerconfig.Report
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

func backendsByState(counts v1alpha1.BackendCounts) map[string]int32 {
	return map[string]int32{
		"ready": counts.Ready, "failing": counts.Failing, "draining": counts.Draining,
		"not_ready": counts.Total - counts.Ready - counts.Failing - counts.Draining,
	}
}

// setBackends takes the counts in a binding's status. One that has none gets zeros, so that an alert on ready sees it.
func (m *Metrics) setBackends(binding cache.ObjectName, counts *v1alpha1.BackendCounts) {
	for state, count := range backendsByState(ptr.Deref(counts, v1alpha1.BackendCounts{})) {
		m.backends.WithLabelValues(binding.Namespace, binding.Name, state).Set(float64(count))
	}
}

func (m *Metrics) forgetBackends(binding cache.ObjectName) {
	for state := range backendsByState(v1alpha1.BackendCounts{}) {
		m.backends.Delete(map[string]string{"namespace": binding.Namespace, "name": binding.Name, "state": state})
	}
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
	case o.fault() != nil || o.reach.None:
		return "failing"
	case o.refusal != nil:
		return "stalled"
	case o.deleting || o.applied == nil || !o.current:
		return "pending"
	}
	if reason, _ := o.degraded(); reason != "" {
		return "degraded"
	}
	return "programmed"
}
