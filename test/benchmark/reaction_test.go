//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// runHeartbeat runs the library that peer-agent is built on, over HTTP/1.1 as it does, until ctx ends.
func runHeartbeat(ctx context.Context, group *sync.WaitGroup, config *rest.Config, peer *v1alpha1.PeerEndpoint) (*heartbeat.Heartbeat, error) {
	config = rest.CopyConfig(config)
	config.NextProtos = []string{"http/1.1"}
	h, err := heartbeat.New(heartbeat.Config{
		Client: peeringClient(config).PeeringV1alpha1().PeerEndpoints(namespace), Peer: peer,
		// The server is about to be killed, so there is no point in releasing.
		ReleaseTimeout: time.Nanosecond,
	})
	if err == nil {
		group.Go(func() { _ = h.Run(ctx) })
	}
	return h, err
}

func localPeer(name string, port int) *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{framework.Loopback}, Ports: []v1alpha1.PeerPort{{Port: int32(port)}}},
	}
}

// listen makes a binding over all peers, and returns its address.
func listen(t *testing.T, server *framework.Server) string {
	port := framework.FreePort()
	_, err := server.Peering.LBBindings(namespace).Create(t.Context(), &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "lb"},
		Spec:       v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{}, Ports: []v1alpha1.BindingPort{{Port: int32(port)}}},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
	address := framework.HostPort(framework.Loopback, port)
	server.Await(t, "the balancer", func() error { return framework.Dial(address) })
	return address
}

// reaction measures the time from a peer's report that it is ready, or not ready, until the answers through
// HAProxy show that traffic has followed.
func reaction(t *testing.T) figures {
	const reports = 300
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
		"default: edge\nproviders:\n- {name: edge, haproxy: {stateDir: %q, binary: %q}}\n", framework.HAProxyIn(t, framework.TempDir(t)), framework.Tool(t, "haproxy", ""))})
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	var flapping *heartbeat.Heartbeat
	for _, name := range []string{"steady", "flapping"} {
		var err error
		peer := localPeer(name, framework.StartBackend(t, name, framework.Loopback).Port)
		flapping, err = runHeartbeat(t.Context(), &running, framework.LoadConfig(t, server.Issue(t, "peer", name, "--namespace="+namespace)), peer)
		framework.Must(t, err)
	}
	url := "http://" + listen(t, server)
	for _, name := range []string{"steady", "flapping"} {
		server.Await(t, "an answer from "+name, func() error {
			if answer, err := framework.Get(nil, url); answer != name {
				return fmt.Errorf("got %q (error: %w)", answer, err)
			}
			return nil
		})
	}

	defer profile(t, server.Direct.Config, "reaction", 3)()
	var delays []float64
	for i := range reports {
		// Round robin may skip a server just after a change, but never three times. So four answers in a row
		// from "steady" prove that "flapping" is out.
		ready, want, needed := false, "steady", 4
		if i%2 == 1 {
			ready, want, needed = true, "flapping", 1
		}
		began := time.Now()
		flapping.SetReady(ready)
		for streak := 0; streak < needed; {
			answer, err := framework.Get(nil, url)
			if err != nil || time.Since(began) > 10*time.Second {
				t.Fatalf("report %d did not reach the traffic (error: %v)", i, err)
			}
			if streak++; answer != want {
				streak = 0
				time.Sleep(500 * time.Microsecond)
			}
		}
		delays = append(delays, milliseconds(time.Since(began)))
	}
	return figures{"reaction-p50": quantile(delays, 0.5), "reaction-p99": quantile(delays, 0.99)}
}
