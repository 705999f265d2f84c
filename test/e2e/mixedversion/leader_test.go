//go:build e2e

package mixedversion

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMixedVersionLeaderLoss(t *testing.T) {
	t.Parallel()
	replicas, balancer := startReplicas(t)
	others := func(leader *framework.Server) []*framework.Server {
		return slices.DeleteFunc(slices.Clone(replicas), func(s *framework.Server) bool { return s == leader })
	}
	addPeer := func(via *framework.Server, name string) {
		_, err := via.Peering.PeerEndpoints("default").Create(t.Context(), framework.StartBackend(t, name, framework.NewAddress(t)).Peer("web"), metav1.CreateOptions{})
		framework.Must(t, err)
	}
	addPeer(replicas[0], "first")
	url := createBinding(t, replicas[0], balancer, 1)

	framework.Exclusive(t)
	killed := framework.Leader(t, replicas...)
	replicas = others(killed)
	killed.Kill(t)
	start := time.Now()
	addPeer(replicas[0], "second")
	framework.Within(t, 10*time.Second-time.Since(start), "another replica to reconcile", func() error {
		if name, err := framework.Get(nil, url); name != "second" {
			return fmt.Errorf("the balancer answered %q: %w", name, err)
		}
		return nil
	})
	t.Logf("traffic reached a new peer %v after the leader was killed", time.Since(start).Round(time.Millisecond))

	// The watch event for the new peer waits in the frozen leader's socket. When it resumes, it must not act
	// on that event and recreate the deleted balancer.
	frozen := framework.Leader(t, replicas...)
	last := others(frozen)[0]
	frozen.Freeze(t)
	addPeer(last, "third")
	framework.Must(t, last.Peering.LBBindings("default").Delete(t.Context(), "web", metav1.DeleteOptions{}))
	awaitStatus(t, last.Client, bindingsPath+"/web", http.StatusNotFound)
	frozen.Resume(t)
	framework.Consistently(t, 3*time.Second, "no balancer", func() error {
		if framework.Dial(strings.TrimPrefix(url, "http://")) == nil {
			return errors.New("its port is open")
		}
		return nil
	})
	if framework.Leader(t, replicas...) != last {
		t.Error("the resumed replica leads again")
	}
	last.Stop(t)
	framework.Leader(t, frozen)
}

func TestMixedVersionDeposedLeaderStopsItsProxy(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	first := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	binding, err := first.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	listening := func() error {
		return framework.Dial(framework.HostPort(framework.Loopback, int(binding.Spec.Ports[0].Port)))
	}
	framework.Eventually(t, "the balancer", listening)

	// If a term ends and no other replica takes over, the balancer keeps running.
	etcd.Members[0].Freeze(t)
	first.Await(t, "the term to end", func() error {
		if framework.Must(t, listening()); !strings.Contains(first.Log(), "Campaigning for leadership again") {
			return errors.New("it has not")
		}
		return nil
	})
	etcd.Members[0].Resume(t)
	framework.Leader(t, first)
	if strings.Contains(first.Log(), "Stopping a proxy balancer") {
		t.Error("an outage of etcd stopped the balancer")
	}

	second := framework.StartServer(t, framework.ServerOptions{Join: first})
	first.Freeze(t)
	framework.Must(t, second.Peering.LBBindings("default").Delete(t.Context(), "web", metav1.DeleteOptions{}))
	awaitStatus(t, second.Client, bindingsPath+"/web", http.StatusNotFound)
	first.Resume(t)
	framework.Eventually(t, "the balancer to go", func() error {
		if listening() == nil {
			return errors.New("its port is open")
		}
		return nil
	})
}
