//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// dnsReaction measures the time from a peer's report that it is ready, or not ready, until BIND's answer for
// the binding's name shows it. Each peer goes in and out once, since more would be flapping.
func dnsReaction(t *testing.T) figures {
	const steadyPeers, reportingPeers = 10, 150
	bind := framework.StartBIND(t, framework.BINDOptions{})
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.DNSProvider(bind.Address(), bind.KeyFile, 5)})
	ca, err := pki.Load(server.PKI(""), pki.PeerRole)
	framework.Must(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)

	var steady []string
	reporting := map[string]*heartbeat.Heartbeat{}
	for i := range steadyPeers + reportingPeers {
		peer, address := localPeer(fmt.Sprint("peer-", i), 8080), fmt.Sprint("192.0.2.", i+1)
		peer.Spec.Addresses = []string{address}
		pair, err := ca.Issue(pki.Peer{Namespace: namespace, Name: peer.Name}.Subject(), time.Hour)
		framework.Must(t, err)
		config := rest.AnonymousClientConfig(server.Config)
		config.CertData, config.KeyData = pair.Cert, pair.Key
		client, err := failover.NewClient(config, nil, namespace)
		framework.Must(t, err)
		// The server is about to be killed, so there is no point in releasing.
		h, err := heartbeat.New(heartbeat.Config{Client: client, Peer: peer, ReleaseTimeout: time.Nanosecond})
		framework.Must(t, err)
		if h.SetReady(i < steadyPeers); i < steadyPeers {
			steady = append(steady, address)
		} else {
			reporting[address] = h
		}
		running.Go(func() { _ = h.Run(t.Context()) })
	}
	_, err = server.Peering.LBBindings(namespace).Create(t.Context(), &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "lb"},
		Spec:       v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{}, Ports: []v1alpha1.BindingPort{{Name: "http", Port: 8080}}},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
	server.Await(t, "every peer to hold its lease", func() error {
		list, err := server.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		holding := slices.DeleteFunc(list.Items, func(peer v1alpha1.PeerEndpoint) bool { return peer.Status.Lease == nil })
		if len(holding) < steadyPeers+reportingPeers {
			return fmt.Errorf("%d do", len(holding))
		}
		return nil
	})
	processes{server.Process}.awaitIdle(t)
	awaitAddresses(t, bind, steady)

	defer profile(t, server.Direct.Config, "dns-reaction", 3)()
	var delays []float64
	report := func(h *heartbeat.Heartbeat, ready bool, want []string) {
		began := time.Now()
		h.SetReady(ready)
		awaitAddresses(t, bind, want)
		delays = append(delays, milliseconds(time.Since(began)))
	}
	for address, h := range reporting {
		report(h, true, append(slices.Clip(steady), address))
		report(h, false, steady)
	}
	return figures{"dns-reaction-p50": quantile(delays, 0.5), "dns-reaction-p99": quantile(delays, 0.99)}
}

// awaitAddresses waits until the binding's name has exactly these A records. It polls far more often than framework.Eventually.
func awaitAddresses(t *testing.T, bind *framework.BIND, want []string) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(500 * time.Microsecond) {
		if err := bind.Answers(t.Context(), "lb."+namespace, dns.TypeA, want...); err == nil || time.Now().After(deadline) {
			framework.Must(t, err)
			return
		}
	}
}
