//go:build e2e && benchmark

package benchmark_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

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

func startWithHAProxy(t *testing.T) *framework.Server {
	return framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
		"default: edge\nproviders:\n- {name: edge, haproxy: {stateDir: %q, binary: %q}}\n", framework.HAProxyIn(t, framework.TempDir(t)), framework.Tool(t, "haproxy", ""))})
}

// answersThatProveOut is how many answers in a row from one of two backends prove that the other is out.
// Round robin may skip a server just after a change, but never three times.
const answersThatProveOut = 4

// awaitAnswers waits until that many requests in a row have been answered by the named backend.
func awaitAnswers(url, backend string, needed int) error {
	deadline := time.Now().Add(30 * time.Second)
	for streak := 0; streak < needed; {
		answer, err := framework.Get(nil, url)
		if streak++; err != nil || answer != backend {
			if time.Now().After(deadline) {
				return errors.Join(fmt.Errorf("traffic goes to %q, want %q", answer, backend), err)
			}
			streak = 0
			time.Sleep(500 * time.Microsecond)
		}
	}
	return nil
}

// reaction measures the time from a peer's report that it is ready, or not ready, until the answers through
// HAProxy show that traffic has followed. Each peer goes in and out once, since more would be flapping.
func reaction(t *testing.T) figures {
	const peers = 150
	server := startWithHAProxy(t)
	ca, err := pki.Load(server.PKI(""), pki.PeerRole)
	framework.Must(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	start := func(name string, ready bool) *heartbeat.Heartbeat {
		pair, err := ca.Issue(pki.Peer{Namespace: namespace, Name: name}.Subject(), time.Hour)
		framework.Must(t, err)
		config := rest.AnonymousClientConfig(server.Config)
		config.CertData, config.KeyData = pair.Cert, pair.Key
		client, err := failover.NewClient(config, nil, namespace)
		framework.Must(t, err)
		h, err := heartbeat.New(heartbeat.Config{
			Client: client, Peer: localPeer(name, framework.StartBackend(t, name, framework.Loopback).Port),
			// The server is about to be killed, so there is no point in releasing.
			ReleaseTimeout: time.Nanosecond,
		})
		framework.Must(t, err)
		h.SetReady(ready)
		running.Go(func() { _ = h.Run(t.Context()) })
		return h
	}
	start("steady", true)
	waiting := map[string]*heartbeat.Heartbeat{}
	for i := range peers {
		name := fmt.Sprint("peer-", i)
		waiting[name] = start(name, false)
	}
	url := "http://" + listen(t, server)
	server.Await(t, "every peer to hold its lease", func() error {
		list, err := server.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		holding := slices.DeleteFunc(list.Items, func(peer v1alpha1.PeerEndpoint) bool { return peer.Status.Lease == nil })
		if len(holding) <= peers {
			return fmt.Errorf("%d do", len(holding))
		}
		return nil
	})
	processes{server.Process}.awaitIdle(t)
	framework.Must(t, awaitAnswers(url, "steady", answersThatProveOut))

	defer profile(t, server.Direct.Config, "reaction", 3)()
	var delays []float64
	report := func(h *heartbeat.Heartbeat, ready bool, backend string, answers int) {
		began := time.Now()
		h.SetReady(ready)
		framework.Must(t, awaitAnswers(url, backend, answers))
		delays = append(delays, milliseconds(time.Since(began)))
	}
	for name, h := range waiting {
		report(h, true, name, 1)
		report(h, false, "steady", answersThatProveOut)
	}
	return figures{"reaction-p50": quantile(delays, 0.5), "reaction-p99": quantile(delays, 0.99)}
}
