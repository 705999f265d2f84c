package binding

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// checks is the part of the world that runs health checks, on the balancer hosts 1 and 2.
type checks struct {
	// failsOn has, by peer, one digit for each host on which it fails. allFail overrides it.
	failsOn map[string]string
	allFail bool
	// reportErr, if set, is the answer to ReportBackends. reports counts those calls.
	reportErr error
	reports   int
	// watcher is the callback of the running WatchBackends, if any.
	watcher func(provider.Ref)
	// events has the reason and message of each that the controller has recorded.
	events []string
}

func trustCheck(spec *v1alpha1.LBBindingSpec) {
	spec.OnLivenessLoss, spec.HealthCheck = v1alpha1.LivenessLossTrustHealthCheck, &v1alpha1.Probe{PeriodSeconds: 2, FailureThreshold: 2}
}

func (w *world) fails(peer, host string) bool {
	return w.allFail || strings.Contains(w.failsOn[peer], host)
}

func (w *world) setFailsOn(peer, hosts string) {
	w.change(func() { w.failsOn[peer] = hosts })
}

// change runs f, and then tells the watcher of every balancer.
func (w *world) change(f func()) {
	w.mu.Lock()
	f()
	watcher, balancers := w.watcher, slices.Collect(maps.Values(w.balancers))
	w.mu.Unlock()
	for _, balancer := range balancers {
		if watcher != nil {
			watcher(balancer.Ref)
		}
	}
}

func (w *world) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	w.change(func() { w.watcher = changed })
	<-ctx.Done()
	w.locked(func() { w.watcher = nil })
}

// ReportBackends may fail or panic, and its answer is out of date by the time that it arrives.
func (w *world) ReportBackends(_ context.Context, ref provider.Ref) (hosts []provider.HostReport, _ error) {
	defer time.Sleep(5*time.Millisecond + time.Duration(w.dice("report"+ref.Name).IntN(1e5)))
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reports++
	balancer, exists := w.balancers[ref.Name]
	switch {
	case w.reportErr != nil:
		return nil, w.reportErr
	case w.oneIn(40, "report panics", ref.Name):
		panic("nil map")
	case w.oneIn(10, "report fails", ref.Name):
		return nil, errAway
	case !exists:
		return nil, provider.ErrNotFound
	}
	for _, name := range []string{"1", "2"} {
		host := provider.HostReport{Host: name}
		for _, backend := range balancer.Backends {
			report := provider.BackendReport{Name: backend.Name, Check: v1alpha1.CheckPassing}
			if balancer.Spec.HealthCheck == nil {
				report.Check = v1alpha1.CheckUnchecked
			} else if w.fails(backend.Name, name) {
				report.Check, report.Message = v1alpha1.CheckFailing, "status 503"
			}
			host.Backends = append(host.Backends, report)
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

// eventLog records events in the world.
type eventLog struct {
	record.EventRecorder
	w *world
}

func (l eventLog) Event(_ runtime.Object, _, reason, message string) {
	l.w.locked(func() { l.w.events = append(l.w.events, reason+" "+message) })
}

// backendsMetric returns the series of peer_apiserver_binding_backends, as name/namespace/state=value.
func backendsMetric(t *testing.T, c *Controller) string {
	registry := metrics.NewKubeRegistry()
	registry.RawMustRegister(c.config.Metrics.backends.GaugeVec)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var all []string
	for _, family := range families {
		for _, series := range family.GetMetric() {
			l := series.GetLabel()
			all = append(all, fmt.Sprintf("%s/%s/%s=%v", l[0].GetValue(), l[1].GetValue(), l[2].GetValue(), series.GetGauge().GetValue()))
		}
	}
	return strings.Join(all, " ")
}
