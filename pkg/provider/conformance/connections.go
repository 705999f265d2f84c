package conformance

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func membershipChanges(f *fixture) {
	backends := []provider.Backend{f.backend("a"), f.backend("b"), f.backend("c")}
	request := f.request(backends[0])
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	f.ensure(request)
	existing := f.connectEach(request)["a"]
	address := f.address(request)

	for i := range 30 {
		var load sync.WaitGroup
		load.Go(func() {
			for range 10 {
				if _, err := tryBackend(netip.Addr{}, address); err != nil {
					f.Errorf("during change %d: %v", i, err)
					return
				}
			}
		})
		// Each set shares no backend with the previous one, so a provider that removes before
		// it adds would fail a connection.
		request.Backends = []provider.Backend{backends[(i+1)%len(backends)]}
		_, err := f.tryEnsure(request)
		load.Wait()
		if err != nil {
			f.Fatalf("Ensure: %v", err)
		}
	}
	f.expectOpen(existing)
}

// takeOutOfRotation connects to five backends, and then stops new connections to four of them,
// each in a different way. It returns the connections by backend name.
func (f *fixture) takeOutOfRotation(drainSeconds int32) (provider.Request, map[string]*client) {
	draining, notReady, ready, weightless := f.backend("draining"), f.backend("not-ready"), f.backend("ready"), f.backend("weightless")
	request := f.request(draining, notReady, ready, f.backend("unlisted"), weightless)
	request.Spec.DrainTimeoutSeconds = &drainSeconds
	f.ensure(request)
	clients := f.connectEach(request)

	weightless.Weight = 0
	request.Backends = []provider.Backend{inState(provider.BackendDraining, draining), inState(provider.BackendNotReady, notReady), ready, weightless}
	f.ensure(request)
	f.expectTargets(request, "ready")
	return request, clients
}

func drain(f *fixture) {
	request, clients := f.takeOutOfRotation(3600)
	for _, c := range clients {
		f.expectOpen(c)
	}
	f.expectConnected(request, "draining", "not-ready", "ready", "unlisted", "weightless")
	clients["draining"].close()
	clients["unlisted"].close()
	f.expectConnected(request, "not-ready", "ready", "weightless")
}

func drainTimeout(f *fixture) {
	start := time.Now()
	request, clients := f.takeOutOfRotation(1)
	for _, name := range []string{"draining", "not-ready", "unlisted"} {
		f.expectClosed(clients[name])
		if elapsed := time.Since(start); elapsed < time.Second {
			f.Errorf("%s lost its connection after %s, within its drain timeout of 1s", name, elapsed)
		}
	}
	f.expectOpen(clients["ready"])
	f.expectOpen(clients["weightless"])
	f.expectConnected(request, "ready", "weightless")
}

// withHealthPort gives a backend a second port, which fails HTTP checks while unhealthy is true.
func (f *fixture) withHealthPort(backend provider.Backend, unhealthy *atomic.Bool, failed *atomic.Int32) provider.Backend {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if unhealthy.Load() || r.URL.Path != "/healthz" {
			failed.Add(1)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	f.Cleanup(server.Close)
	return withHealthListener(backend, server.Listener)
}

func healthCheck(f *fixture) {
	var unhealthy, never atomic.Bool
	var drainingFails, otherFails atomic.Int32
	a := f.withHealthPort(f.backend("a"), &never, &otherFails)
	b := f.withHealthPort(f.backend("b"), &unhealthy, &otherFails)
	c := f.withHealthPort(f.backend("c"), &unhealthy, &drainingFails)
	request := f.request(a, b, c)
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	request.Spec.HealthCheck = &v1alpha1.Probe{
		HTTPGet:       &v1alpha1.HTTPGetAction{Port: new(intstr.FromString(healthPortName)), Path: "/healthz"},
		PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1,
	}
	f.ensure(request)
	clients := f.connectEach(request)
	f.setBackends(request, a, b, inState(provider.BackendDraining, c))
	f.expectTargets(request, "a", "b")

	unhealthy.Store(true)
	f.expectClosed(clients["b"])
	f.expectTargets(request, "a")
	// A provider may stop checking a draining backend, so give it one period to fail.
	for deadline := time.Now().Add(time.Second); drainingFails.Load() == 0 && time.Now().Before(deadline); {
		time.Sleep(pollInterval)
	}

	unhealthy.Store(false)
	f.expectTargets(request, "a", "b")
	f.expectOpen(clients["a"])
	f.expectOpen(clients["c"])
}

func idleTimeout(f *fixture) {
	request := f.request(f.backend("a"))
	request.Spec.IdleTimeoutSeconds = new(int32(5))
	f.ensure(request)
	// The busy connection is the older, so a limit on age would cut it first.
	busy, quiet := f.connectEach(request)["a"], f.connectEach(request)["a"]

	closed := make(chan struct{})
	go func() {
		defer close(closed)
		_, _ = quiet.readLine(2 * waitTimeout)
	}()
	deadline := time.After(waitTimeout)
	for open := true; open; f.expectOpen(busy) {
		select {
		case <-closed:
			open = false
		case <-deadline:
			f.Fatalf("a silent connection is still open after %s", waitTimeout)
		case <-time.After(100 * time.Millisecond):
		}
	}
}
