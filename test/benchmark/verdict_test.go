//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// switchable is a backend whose health check can be made to fail.
type switchable struct {
	mu      sync.Mutex
	failing bool
	// firstCheck is when the first check since the last switch was answered.
	firstCheck time.Time
}

func (s *switchable) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.firstCheck.IsZero() {
		s.firstCheck = time.Now()
	}
	if s.failing {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}

func (s *switchable) set(failing bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failing, s.firstCheck = failing, time.Time{}
}

func (s *switchable) sinceFirstCheck() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.firstCheck)
}

// verdictDelay measures the time from the health check that changes a backend's verdict until a watch
// sees that in the binding's status. Its row is the longest delay with any provider.
func verdictDelay(t *testing.T) figures {
	const switches = 10
	host, haproxy := framework.NewBalancer(t, nil), framework.Tool(t, "haproxy", "")
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(host) + fmt.Sprintf(
		"- {name: proxy, proxy: {}}\n- {name: haproxy, haproxy: {stateDir: %q, binary: %q}}\n", framework.HAProxyIn(t, framework.TempDir(t)), haproxy)})
	host.Run(t, server, "--haproxy-binary="+haproxy)

	backend := &switchable{}
	listener := httptest.NewServer(backend)
	t.Cleanup(listener.Close)
	// With a second backend the binding stays Ready and only its counts change, which is the slower path.
	for name, port := range map[string]int{
		"switching": int(netip.MustParseAddrPort(listener.Listener.Addr().String()).Port()),
		"steady":    framework.StartBackend(t, "steady", framework.Loopback).Port,
	} {
		_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), localPeer(name, port), metav1.CreateOptions{})
		framework.Must(t, err)
	}

	measured, bindings := figures{}, server.Peering.LBBindings(namespace)
	for _, provider := range []string{"proxy", "haproxy", "remote"} {
		binding, err := bindings.Create(t.Context(), &v1alpha1.LBBinding{
			ObjectMeta: metav1.ObjectMeta{Name: provider},
			Spec: v1alpha1.LBBindingSpec{
				Provider: provider, PeerSelector: &metav1.LabelSelector{}, Ports: []v1alpha1.BindingPort{{Port: int32(framework.FreePort())}},
				HealthCheck: &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}, PeriodSeconds: 1, FailureThreshold: 1},
			},
		}, metav1.CreateOptions{})
		framework.Must(t, err)
		awaitReady := func(ready int32) {
			ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
			defer cancel()
			changes, err := bindings.Watch(ctx, metav1.SingleObject(binding.ObjectMeta))
			framework.Must(t, err)
			_, err = watchtools.UntilWithoutRetry(ctx, changes, func(event apiwatch.Event) (bool, error) {
				if changed, ok := event.Object.(*v1alpha1.LBBinding); ok {
					binding = changed
				}
				return binding.Status.Backends != nil && binding.Status.Backends.Ready == ready, nil
			})
			framework.Must(t, err)
		}
		awaitReady(2)
		var delays []float64
		for i := range switches {
			backend.set(i%2 == 0)
			awaitReady(int32(1 + i%2))
			delays = append(delays, milliseconds(backend.sinceFirstCheck()))
		}
		measured["verdict-to-status/"+provider] = quantile(delays, 0.5)
		measured["verdict-to-status"] = max(measured["verdict-to-status"], slices.Max(delays))

		// Its checks would be mistaken for those of the next provider.
		server.Kubectl(t, "delete", "lbbinding", provider)
	}
	return measured
}
