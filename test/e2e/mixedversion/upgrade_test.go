//go:build e2e

package mixedversion

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startReplicas starts three standalone replicas on one etcd, and their balancer host.
func startReplicas(t *testing.T, flags ...string) ([]*framework.Server, *framework.Balancer) {
	t.Helper()
	balancer := framework.NewBalancer(t, nil)
	options := framework.ServerOptions{Etcd: framework.StartEtcd(t), ProviderConfig: framework.RemoteProvider(balancer), Flags: flags}
	options.Join = framework.StartServer(t, options)
	balancer.Run(t, options.Join, "--provider=proxy")
	replicas := []*framework.Server{options.Join, framework.StartServer(t, options), framework.StartServer(t, options)}
	awaitRegistered(t, replicas...)
	return replicas, balancer
}

// createBinding returns the URL of its balancer.
func createBinding(t *testing.T, via *framework.Server, balancer *framework.Balancer, backends int) string {
	t.Helper()
	binding, err := via.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the binding's backends", func() error { return via.HasReadyBackends(t.Context(), "default", "web", backends) })
	return "http://" + framework.HostPort(balancer.Address, int(binding.Spec.Ports[0].Port))
}

func TestMixedVersionRollingUpgrade(t *testing.T) {
	t.Parallel()
	replicas, balancer := startReplicas(t, withoutBindings)
	for i := range replicas {
		backend := framework.StartBackend(t, fmt.Sprint("web-", i), framework.NewAddress(t))
		backend.StartAgent(t, "web", slices.Concat(replicas[i:], replicas[:i]), "--lease-duration=4s", "--probe=none")
	}
	upgrade := func(replica *framework.Server) {
		replica.RemoveFlag("--runtime-config")
		replica.Restart(t)
		replica.WaitReady(t)
		awaitRegistered(t, replica)
	}
	upgrade(replicas[0])
	traffic := framework.StartHTTPLoad(t, 20, createBinding(t, replicas[1], balancer, 3))
	peersBefore := readySince(t, replicas[0])

	// Like a client behind a balancer, this goes on to the next replica if one is stopping.
	var turn atomic.Int32
	reads := framework.StartLoad(t, 30, func(ctx context.Context) (_ string, err error) {
		first := int(turn.Add(1))
		for i := range replicas {
			replica := replicas[(first+i)%len(replicas)]
			if _, err = replica.Raw(ctx, bindingsPath+"/web"); err == nil {
				_, err = replica.Raw(ctx, apiPath+"/namespaces/default/peerendpoints/web-0")
			}
			if err == nil || apierrors.IsNotFound(err) {
				return replica.Name, err
			}
		}
		return "", err
	})

	ensures := func(replica *framework.Server) float64 {
		return replica.Metric(t, "peer_apiserver_provider_calls_total", `call="ensure"`) + replica.Metric(t, "peer_apiserver_provider_calls_total", `call="delete"`)
	}
	before := ensures(replicas[0])
	upgrade(replicas[1])
	upgrade(replicas[2])
	if got := ensures(replicas[0]) + ensures(replicas[1]) + ensures(replicas[2]) - before; got != 0 {
		t.Errorf("upgrading replicas that do not lead made %v provider calls", got)
	}
	upgrade(replicas[0])
	leader := framework.Leader(t, replicas...)
	// Watch for longer than one lease duration, so that a false expiry would show.
	framework.Consistently(t, 5*time.Second, "no call but the new leader's one check for drift", func() error {
		if got := ensures(leader); got > 1 {
			return fmt.Errorf("%v calls", got)
		}
		return nil
	})

	if answers := reads.StopClean(t).Answers; len(answers) != len(replicas) {
		t.Errorf("not all replicas answered: %v", answers)
	}
	traffic.StopClean(t)
	for _, peer := range listPeers(t, leader) {
		// Even a brief expiry would have changed lastTransitionTime.
		if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready.Status != metav1.ConditionTrue || !ready.LastTransitionTime.Time.Equal(peersBefore[peer.Name]) {
			t.Errorf("%s did not stay Ready: %+v", peer.Name, ready)
		}
	}
}

func listPeers(t *testing.T, via *framework.Server) []v1alpha1.PeerEndpoint {
	t.Helper()
	list, err := via.Peering.PeerEndpoints("default").List(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	return list.Items
}

func readySince(t *testing.T, via *framework.Server) map[string]time.Time {
	t.Helper()
	since := map[string]time.Time{}
	for _, peer := range listPeers(t, via) {
		since[peer.Name] = meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady).LastTransitionTime.Time
	}
	return since
}
