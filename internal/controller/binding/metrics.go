package binding

import (
	"errors"
	"time"

	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The states by which bindings are counted.
const (
	stateProgrammed = "programmed"
	stateDegraded   = "degraded"
	statePending    = "pending"
	stateFailing    = "failing"
	stateStalled    = "stalled"
)

// Metrics outlast the terms of a process.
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
			Help: "Time from the leader seeing a change to a peer or Node until a balancer holds it.",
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
	for _, state := range []string{stateProgrammed, stateDegraded, statePending, stateFailing, stateStalled} {
		m.bindings.WithLabelValues(state).Set(0)
	}
}

func (m *Metrics) observeCall(name, verb string, err error, took time.Duration) {
	result, optional := "error", verb == "list" || verb == "connected"
	if _, pending := errors.AsType[*provider.RetryError](err); pending {
		result = "pending"
	} else if _, refused := errors.AsType[*provider.RefusedError](err); refused {
		result = "refused"
	} else if err == nil || errors.Is(err, provider.ErrNotFound) || optional && errors.Is(err, errors.ErrUnsupported) {
		result = "success"
	}
	m.calls.WithLabelValues(name, verb, result).Inc()
	m.latency.WithLabelValues(name, verb).Observe(took.Seconds())
}

func (m *Metrics) moveBinding(from, to *outcome) {
	was, is := from.state(), to.state()
	if was != is && was != "" {
		m.bindings.WithLabelValues(was).Dec()
	}
	if was != is && is != "" {
		m.bindings.WithLabelValues(is).Inc()
	}
}

func (o *outcome) state() string {
	if o == nil {
		return ""
	}
	_, pending := errors.AsType[*provider.RetryError](o.failure)
	switch {
	case o.failure != nil && !pending:
		return stateFailing
	case o.refusal != nil:
		return stateStalled
	case o.deleting || o.held == nil || !o.current:
		return statePending
	}
	if reason, _ := o.held.degraded(); reason != "" {
		return stateDegraded
	}
	return stateProgrammed
}
