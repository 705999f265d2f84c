//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/informers"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

const (
	peersPerBinding = 10
	leaseSeconds    = 15
	fleetDuration   = 2 * time.Minute
	joinTimeout     = 5 * time.Minute
)

// fleet runs peers against one standalone server with its embedded etcd. As in a
// real fleet, each has its own certificate and connection.
func fleet(size int) func(*testing.T) figures {
	return func(t *testing.T) figures {
		server := framework.StartServer(t, framework.ServerOptions{
			Path: framework.Build(t, "./examples/custom-cloud"), Flags: []string{"--cloud-provider=" + recordingcloud.Name},
		})
		ca, err := pki.Load(server.PKI(""), pki.PeerRole)
		framework.Must(t, err)
		group := func(n int) labels.Set { return labels.Set{"group": fmt.Sprint(n)} }
		forEach(t, size/peersPerBinding, func(n int) error {
			_, err := server.Peering.LBBindings(namespace).Create(t.Context(), &v1alpha1.LBBinding{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("lb-", n)},
				Spec:       v1alpha1.LBBindingSpec{PeerSelector: metav1.SetAsLabelSelector(group(n)), Ports: []v1alpha1.BindingPort{{Port: 80}}},
			}, metav1.CreateOptions{})
			return err
		})
		joined, lost := followFleet(t, server)

		var running sync.WaitGroup
		t.Cleanup(running.Wait)
		deadline := time.Now().Add(joinTimeout)
		for n := range size {
			peer := localPeer(fmt.Sprint("peer-", n), 8080)
			peer.Labels = group(n / peersPerBinding)
			peer.Spec.Addresses[0] = netip.AddrFrom4([4]byte{127, 1, byte(n >> 8), byte(n)}).String()
			peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: leaseSeconds}
			pair, err := ca.Issue(pki.Peer{Namespace: namespace, Name: peer.Name, Labels: peer.Labels}.Subject(), time.Hour)
			framework.Must(t, err)
			config := rest.AnonymousClientConfig(server.Config)
			config.CertData, config.KeyData = pair.Cert, pair.Key
			_, err = runHeartbeat(t.Context(), &running, config, peer)
			framework.Must(t, err)
			// Limit how many peers join at once, as in a real fleet.
			for ; n-int(joined.Load()) >= clients; time.Sleep(time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("only %d peers became Ready in %v", joined.Load(), joinTimeout)
				}
			}
		}
		server.Await(t, "every binding to have its peers", func() error {
			list, err := server.Peering.LBBindings(namespace).List(t.Context(), metav1.ListOptions{})
			if err != nil {
				return err
			}
			for _, binding := range list.Items {
				if counts := binding.Status.Backends; counts == nil || counts.Ready != peersPerBinding {
					return fmt.Errorf("%s has %+v", binding.Name, counts)
				}
			}
			return nil
		})

		name := fmt.Sprint("fleet-", size)
		wait := profile(t, server.Direct.Config, name, 10)
		renewals := func() float64 { return server.Metric(t, "peer_apiserver_lease_renewals_total", `result="renewed"`) }
		renewed, cpu := renewals(), processes{server.Process}.cpu(t)
		time.Sleep(fleetDuration)
		cpu = processes{server.Process}.cpu(t) - cpu
		// A server that fell behind on renewals would use less CPU, which must not count as a good result.
		if renewed = renewals() - renewed; renewed < 0.98*float64(size)*fleetDuration.Seconds()/(leaseSeconds/3) {
			t.Errorf("%d peers renewed only %.0f times in %v", size, renewed, fleetDuration)
		}
		peak := float64(server.PeakMiB(t))
		if wait(); *profiles != "" {
			saveProfile(t, server.Direct.Config, name+"-heap.prof", "heap")
		}
		return figures{"fleet-expiries": float64(lost.Load()), "fleet-peak": peak, "fleet-memory": peak, "fleet-cpu": cpu.Seconds(), "fleet-renewals": renewed}
	}
}

// followFleet counts how often a peer became Ready, and how often one stopped being Ready.
func followFleet(t *testing.T, server *framework.Server) (joined, lost *atomic.Int64) {
	joined, lost = new(atomic.Int64), new(atomic.Int64)
	ready := func(object any) bool {
		return meta.IsStatusConditionTrue(object.(*v1alpha1.PeerEndpoint).Status.Conditions, v1alpha1.ConditionReady)
	}
	factory := informers.NewSharedInformerFactoryWithOptions(peeringClient(server.Config), 0, informers.WithNamespace(namespace))
	_, err := factory.Peering().V1alpha1().PeerEndpoints().Informer().AddEventHandler(cache.FilteringResourceEventHandler{
		FilterFunc: ready,
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: func(any) { joined.Add(1) }, DeleteFunc: func(any) { lost.Add(1) }},
	})
	framework.Must(t, err)
	factory.Start(t.Context().Done())
	return joined, lost
}
