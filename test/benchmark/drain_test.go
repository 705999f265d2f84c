//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	apiwatch "k8s.io/apimachinery/pkg/watch"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// drainsInARow is how many peers are drained before they are all put back.
	drainsInARow = 25
	timedDrains  = 2 * drainsInARow
	// costedDrains is enough for their CPU time to include garbage collection.
	costedDrains = 6 * drainsInARow
)

// drains measures one drain in a binding of so many peers, beside other bindings of the namespace that have one peer each.
// Its rows are drain-time-SUFFIX and drain-cpu-SUFFIX for the proxy provider, and the same with -haproxy added.
func drains(suffix string, peers, unrelated int) func(*testing.T) figures {
	return func(t *testing.T) figures {
		server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
			"default: proxy\nproviders:\n- {name: proxy, proxy: {}}\n- {name: haproxy, haproxy: {stateDir: %q, binary: %q}}\n",
			framework.HAProxyIn(t, framework.TempDir(t)), framework.Tool(t, "haproxy", ""))})
		client := peeringClient(server.Config).PeeringV1alpha1()
		// Group 0 has the peers to drain, and each unrelated binding has a group of its own.
		group := func(n int) labels.Set { return labels.Set{"group": fmt.Sprint(n)} }
		backendPort := answerWithAddress(t)
		forEach(t, peers+unrelated, func(n int) error {
			address := netip.AddrFrom4([4]byte{127, 1, byte(n / 250), byte(1 + n%250)}).String()
			peer := localPeer(address, backendPort)
			peer.Labels, peer.Spec.Addresses[0] = group(max(0, n+1-peers)), address
			_, err := client.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
			return err
		})
		ports := make([]int, 1+unrelated)
		for n := range ports {
			ports[n] = framework.FreePort()
		}

		measured, bindings := figures{}, client.LBBindings(namespace)
		for _, provider := range []struct{ name, suffix string }{{"proxy", suffix}, {"haproxy", suffix + "-haproxy"}} {
			framework.Must(t, bindings.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
			awaitReadyBindings(t, server, 0)
			forEach(t, len(ports), func(n int) error {
				_, err := bindings.Create(t.Context(), &v1alpha1.LBBinding{
					ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("lb-", n)},
					Spec: v1alpha1.LBBindingSpec{
						Provider: provider.name, PeerSelector: metav1.SetAsLabelSelector(group(n)), Ports: []v1alpha1.BindingPort{{Port: int32(ports[n])}},
						// One request then shows whether a peer still gets traffic, however many peers there are.
						SessionAffinity: v1alpha1.SessionAffinityClientIP,
					},
				}, metav1.CreateOptions{})
				return err
			})
			awaitReadyBindings(t, server, len(ports))
			d := drainer{t: t, server: server, client: client, url: "http://" + framework.HostPort(framework.Loopback, ports[0])}
			drained, delay := d.timeUntilTrafficFollows()
			wait := profile(t, server.Direct.Config, fmt.Sprintf("drain-%s-%d-%d", provider.name, peers, unrelated), 2)
			measured["drain-time-"+provider.suffix], measured["drain-cpu-"+provider.suffix] = delay, d.cpuUntilDrained(drained)
			wait()
		}
		return measured
	}
}

// answerWithAddress serves every address of the test's network namespace on one port, which it
// returns. The answer is the address that was dialled, which is also the name of the peer.
func answerWithAddress(t *testing.T) int {
	port := framework.FreePort()
	listener, err := net.Listen("tcp4", fmt.Sprint(":", port))
	framework.Must(t, err)
	server := &http.Server{ReadHeaderTimeout: framework.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).IP.String())
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return port
}

func awaitReadyBindings(t *testing.T, server *framework.Server, want int) {
	processes{server.Process}.awaitIdle(t)
	server.Await(t, fmt.Sprint(want, " Ready bindings"), func() error {
		list, err := server.Peering.LBBindings(namespace).List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, binding := range list.Items {
			if !meta.IsStatusConditionTrue(binding.Status.Conditions, v1alpha1.ConditionReady) {
				return fmt.Errorf("%s has %+v", binding.Name, binding.Status.Conditions)
			}
		}
		if len(list.Items) != want {
			return fmt.Errorf("there are %d", len(list.Items))
		}
		return nil
	})
}

// drainer drains the peers behind one balancer, one at a time.
type drainer struct {
	t      *testing.T
	server *framework.Server
	client peeringclient.PeeringV1alpha1Interface
	url    string
}

// timeUntilTrafficFollows drains whichever peer answers, until another does. It returns some
// of those peers, which are back in service, and the median time in milliseconds.
func (d drainer) timeUntilTrafficFollows() (names []string, median float64) {
	var delays []float64
	for len(delays) < timedDrains {
		names = nil
		d.following(func(awaitDrained func(string)) {
			for range drainsInARow {
				name, began := d.answer(), time.Now()
				d.setDrain(name, true)
				for d.answer() == name {
					if time.Since(began) > framework.Timeout {
						d.t.Fatalf("%s still gets traffic", name)
					}
				}
				delays, names = append(delays, milliseconds(time.Since(began))), append(names, name)
				awaitDrained(name)
			}
		})
		d.putBack(names)
	}
	return names, quantile(delays, 0.5)
}

// cpuUntilDrained returns the server's CPU time for a drain, in milliseconds. It sends no traffic, which the proxy would add to that.
func (d drainer) cpuUntilDrained(names []string) float64 {
	var used time.Duration
	for range costedDrains / len(names) {
		d.following(func(awaitDrained func(string)) {
			before := d.server.CPUTime(d.t)
			for _, name := range names {
				d.setDrain(name, true)
				awaitDrained(name)
			}
			used += d.server.CPUTime(d.t) - before
		})
		d.putBack(names)
	}
	return milliseconds(used) / costedDrains
}

// following gives work a function that waits until a peer's Drained condition is True.
func (d drainer) following(work func(awaitDrained func(name string))) {
	ctx, cancel := context.WithTimeout(d.t.Context(), framework.Timeout)
	defer cancel()
	list, err := d.client.PeerEndpoints(namespace).List(ctx, metav1.ListOptions{Limit: 1})
	framework.Must(d.t, err)
	changes, err := d.client.PeerEndpoints(namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	framework.Must(d.t, err)
	defer changes.Stop()
	work(func(name string) {
		for event := range changes.ResultChan() {
			peer, ok := event.Object.(*v1alpha1.PeerEndpoint)
			if ok && event.Type == apiwatch.Modified && peer.Name == name && meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionDrained) {
				return
			}
		}
		d.t.Fatalf("%s was never reported as drained", name)
	})
}

// putBack ends the drains, and returns once the balancer has followed.
func (d drainer) putBack(names []string) {
	for _, name := range names {
		d.setDrain(name, false)
	}
	// Status lags, and may not show the drains yet. The live view does not.
	d.server.Await(d.t, "the peers to be back", func() error {
		view, err := d.client.LBBindings(namespace).GetBackends(d.t.Context(), "lb-0", metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, backend := range view.Backends {
			if !backend.Ready {
				return fmt.Errorf("%s is %s", backend.Name, backend.Reason)
			}
		}
		return nil
	})
}

func (d drainer) setDrain(name string, drain bool) {
	_, err := d.client.PeerEndpoints(namespace).Patch(d.t.Context(), name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"drain":%t}}`, drain), metav1.PatchOptions{})
	framework.Must(d.t, err)
}

func (d drainer) answer() string {
	name, err := framework.Get(nil, d.url)
	framework.Must(d.t, err)
	return name
}
