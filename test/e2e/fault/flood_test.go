//go:build e2e

package fault

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const fillers = 200

// This test is not parallel, because it uses all the CPU.
func TestFaultFloodDoesNotStarveHeartbeats(t *testing.T) {
	t.Run("Standalone", func(t *testing.T) {
		server := framework.StartServer(t, framework.ServerOptions{})
		expectHeartbeatsThroughFlood(t, server, server.Config)
	})
	t.Run("Aggregated", func(t *testing.T) {
		kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
		server := framework.StartServer(t, framework.ServerOptions{Kube: kube})
		// The flood uses an ordinary user, because priority and fairness exempts system:masters. It goes
		// straight to the server, because the host cluster's own limits would shield it.
		kube.Kubectl(t, "create", "clusterrolebinding", "flooder", "--clusterrole=cluster-admin", "--user=flooder")
		config := rest.CopyConfig(kube.User(t, "flooder").Config)
		config.Host, config.CAFile = server.URL(), server.Direct.Config.CAFile
		expectHeartbeatsThroughFlood(t, server, config)
	})
}

func expectHeartbeatsThroughFlood(t *testing.T, server *framework.Server, flooder *rest.Config) {
	peers := server.Direct.Peering.PeerEndpoints(namespace)
	for i := range fillers {
		_, err := peers.Create(t.Context(), paddedPeer(fmt.Sprint("filler-", i), 500), metav1.CreateOptions{})
		framework.Must(t, err)
	}
	framework.Exclusive(t)
	const agents = 3
	for i := range agents {
		backend := framework.StartBackend(t, fmt.Sprint("web-", i), framework.Loopback)
		backend.StartAgent(t, "web", []*framework.Server{server}, fmt.Sprint("--lease-duration=", leaseDuration), "--probe=none")
	}
	awaitLeases := func() (leases map[string]*v1alpha1.LeaseRecord) {
		framework.Eventually(t, "the agents to be Ready", func() error {
			list, err := peers.List(t.Context(), metav1.ListOptions{LabelSelector: "app=web"})
			if err != nil {
				return err
			}
			leases = map[string]*v1alpha1.LeaseRecord{}
			for _, peer := range list.Items {
				if meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
					leases[peer.Name] = peer.Status.Lease
				}
			}
			if len(leases) != agents {
				return fmt.Errorf("%d are", len(leases))
			}
			return nil
		})
		return leases
	}
	before := awaitLeases()

	codes := flood(t, flooder)
	peak := server.PeakMiB(t)
	t.Logf("answers by status: %v; peak memory %d MiB", codes, peak)
	// Each request that is admitted takes a megabyte or two.
	if peak > 1500 {
		t.Errorf("the server took %d MiB", peak)
	}
	if len(codes) != 2 || codes[http.StatusOK] == 0 || codes[http.StatusTooManyRequests] == 0 {
		t.Errorf("want some requests served, some refused and no other answer; got %v", codes)
	}

	// If the flood made a lease lapse, that may show only when the next heartbeat acquires it again.
	time.Sleep(leaseDuration)
	if diff := cmp.Diff(before, awaitLeases()); diff != "" {
		t.Errorf("the agents' leases changed (-before +after):\n%s", diff)
	}
	// These count the replica's own lease too.
	if lapsed := server.Metric(t, "peer_apiserver_lease_renewals_total", `result="ended"`) + server.Metric(t, "peer_apiserver_lease_expiries_total"); lapsed > 0 {
		t.Errorf("%v leases lapsed", lapsed)
	}
}

// flood lists and writes for two lease durations, with more clients of each kind than
// the server admits at once, and counts the answers by status.
func flood(t *testing.T, config *rest.Config) map[int]int {
	send := sender(t, config)
	ctx, cancel := context.WithTimeout(t.Context(), 2*leaseDuration)
	defer cancel()
	var clients sync.WaitGroup
	var mu sync.Mutex
	codes := map[int]int{}
	for i := range 900 {
		clients.Go(func() {
			for n := 0; ; n++ {
				var code int
				if i%3 == 0 {
					patch := fmt.Sprintf(`{"metadata": {"labels": {"n": "%d-%d"}}}`, i, n)
					code, _ = send(ctx, http.MethodPatch, fmt.Sprint(peersPath, "/filler-", i%fillers), "application/merge-patch+json", strings.NewReader(patch))
				} else {
					code, _ = send(ctx, http.MethodGet, peersPath, "", nil)
				}
				if ctx.Err() != nil {
					return
				}
				mu.Lock()
				codes[code]++
				mu.Unlock()
			}
		})
	}
	clients.Wait()
	return codes
}
