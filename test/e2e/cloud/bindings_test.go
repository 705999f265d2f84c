//go:build e2e

package cloud_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cloud-provider/api"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func TestCloudConvergesAtFiveCallsASecond(t *testing.T) {
	t.Parallel()
	const bindings, joiners = 100, 50
	c := startCloud(t)
	// The burst allows for calls that leave in step but bunch up on a busy machine.
	quota := rate.NewLimiter(5, 25)
	var refused atomic.Int32
	c.Intercept(func(context.Context, recordingcloud.Call) error {
		if !quota.Allow() {
			refused.Add(1)
			return errors.New("rate exceeded")
		}
		return nil
	})
	s := c.startServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
		"providers:\n- {name: slow, cloud: {name: recording, configFile: %q, callsPerSecond: 5}}\ndefault: slow\n", c.configFile)})
	s.createPeer(t, newPeer(joiners+1))
	for n := 1; n <= joiners; n++ {
		peer := newPeer(n)
		peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
		s.createPeer(t, peer)
	}
	for n := range bindings {
		s.createBinding(t, newBinding(fmt.Sprint("lb-", n)))
	}
	s.awaitBinding(t, "lb-0", "Ready=True/Ready")

	var group sync.WaitGroup
	for n := 1; n <= joiners; n++ {
		group.Go(func() {
			if err := s.heartbeat(t, newPeer(n).Name, v1alpha1.LeaseStateReady); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	s.Await(t, "every balancer to have every peer", func() error {
		full := slices.DeleteFunc(c.Balancers(), func(b recordingcloud.Balancer) bool { return len(b.Nodes) != joiners+1 })
		return same(bindings, len(full))
	})
	for n := range bindings {
		s.awaitBinding(t, fmt.Sprint("lb-", n), "Ready=True/Ready")
	}
	calls := len(c.Records())
	t.Logf("%d calls", calls)
	if calls > 5*bindings/2 || refused.Load() > 0 {
		t.Errorf("%d calls, of which %d were refused; want the joins to coalesce, and none refused", calls, refused.Load())
	}
}

func TestCloudBalancersBelongToOneInstallAndSurviveItsStorage(t *testing.T) {
	t.Parallel()
	c := startCloud(t)
	one, two := c.startServer(t, framework.ServerOptions{}), c.startServer(t, framework.ServerOptions{})
	for n, s := range []server{one, two} {
		s.createPeer(t, newPeer(n+1))
		s.createBinding(t, newBinding("db"))
	}
	first, second := one.awaitBinding(t, "db", "Ready=True/Ready").Status, two.awaitBinding(t, "db", "Ready=True/Ready").Status
	nodes := map[string][]string{}
	for _, balancer := range c.Balancers() {
		nodes[balancer.Name] = balancer.NodeNames()
	}
	if len(nodes) != 2 {
		t.Fatalf("the cloud has %v", nodes)
	}
	framework.Must(t, same(map[string][]string{first.LoadBalancerID: {"db-1"}, second.LoadBalancerID: {"db-2"}}, nodes))
	two.deleteBinding(t, "db")

	exported := one.Kubectl(t, "get", "lbbinding", "db", "--output=yaml")
	one.Stop(t)
	framework.Must(t, os.Rename(filepath.Join(one.DataDir, "etcd"), filepath.Join(framework.TempDir(t), "etcd")))
	one.Start(t)
	one.WaitReady(t)
	seen := len(c.Records())
	one.Apply(t, exported)
	framework.Must(t, same(first.Ingress, one.awaitBinding(t, "db", "Degraded=True/Adopted").Status.Ingress))
	c.awaitNodes(t, "db.lbbinding", "db-1")

	one.createPeer(t, newPeer(3))
	c.awaitNodes(t, "db.lbbinding", "db-3")
	framework.Must(t, same(first.Ingress, one.awaitBinding(t, "db", "Ready=True/Ready").Status.Ingress))
	for _, record := range c.Records()[seen:] {
		if record.Verb != recordingcloud.Get && record.Nodes == 0 {
			t.Errorf("the adopted balancer was emptied: %+v", record)
		}
	}
}

func TestCloudReportsProgressRefusalsAndErrors(t *testing.T) {
	t.Parallel()
	const service = "db.lbbinding"
	c := startCloud(t)
	s := c.startServer(t, framework.ServerOptions{Flags: []string{"--cluster-name=prod"}})
	leased, odd := newPeer(2), newPeer(3)
	leased.Spec.Lease, odd.Spec.Ports[0].Port = &v1alpha1.LeasePolicy{DurationSeconds: 600}, 6432
	for _, peer := range []*v1alpha1.PeerEndpoint{newPeer(1), leased, odd, newPeer(4)} {
		s.createPeer(t, peer)
	}

	t.Log("Provisioning is pending.")
	c.Intercept(func(context.Context, recordingcloud.Call) error {
		return fmt.Errorf("listener: %w", api.NewRetryError("provisioning", 100*time.Millisecond))
	})
	binding := newBinding("db")
	binding.Spec.DrainTimeoutSeconds = new(int32(3))
	s.createBinding(t, binding)
	s.awaitBinding(t, "db", "Programmed=False/Pending")
	c.Intercept(nil)
	s.awaitBinding(t, "db", "Ready=True/Ready")
	framework.Must(t, same("prod", c.awaitNodes(t, service, "db-1", "db-4").Cluster))
	s.awaitSkipped(t, "db", map[string]string{"db-3": v1alpha1.ReasonPortMismatch})

	t.Log("A setting that the cloud lacks is refused, and a drain lasts its whole timeout.")
	framework.Must(t, s.heartbeat(t, "db-2", v1alpha1.LeaseStateReady))
	s.patchBinding(t, "db", `{"spec": {"algorithm": "LeastConnections"}}`)
	s.awaitBinding(t, "db", "Accepted=False/Unsupported")
	began := time.Now()
	s.patchPeer(t, "db-4", `{"spec": {"drain": true}}`)
	c.awaitNodes(t, service, "db-1", "db-2")
	s.awaitPeer(t, "db-4", "Drained=True/Drained")
	if took := time.Since(began); took < 3*time.Second {
		t.Errorf("Drained after %v, before the timeout", took)
	}
	s.patchBinding(t, "db", `{"spec": {"algorithm": null}}`)
	s.awaitBinding(t, "db", "Accepted=True/Accepted")

	t.Log("Heartbeats do not bypass a backoff.")
	c.Intercept(func(context.Context, recordingcloud.Call) error { return errors.New("503") })
	s.patchPeer(t, "db-1", `{"spec": {"addresses": ["192.0.2.101"]}}`)
	s.awaitBinding(t, "db", "Programmed=False/ProviderError")
	const flaps = 60
	seen := len(c.Records())
	for n := range flaps {
		framework.Must(t, s.heartbeat(t, "db-2", []v1alpha1.LeaseState{v1alpha1.LeaseStateNotReady, v1alpha1.LeaseStateReady}[n%2]))
	}
	if calls := len(c.Records()) - seen; calls > 8 {
		t.Errorf("%d changes of state made %d calls to a failing cloud", flaps, calls)
	}
	c.Intercept(nil)
	s.awaitBinding(t, "db", "Programmed=True/Programmed")
}

func TestCloudInstancesDecideReadiness(t *testing.T) {
	t.Parallel()
	const id = "recording://i-1"
	c := startCloud(t)
	c.SetInstance(id, recordingcloud.Instance{Zone: "a", Region: "r", Type: "small"})
	s := c.startServer(t, framework.ServerOptions{Flags: []string{"--resync-period=1s"}})
	peer := newPeer(1)
	peer.Spec.ProviderID = id
	s.createPeer(t, peer)
	s.awaitInstance(t, "db-1", &v1alpha1.InstanceStatus{Zone: "a", Region: "r", Type: "small"})
	settled, err := s.Peering.PeerEndpoints(namespace).Get(t.Context(), "db-1", metav1.GetOptions{})
	framework.Must(t, err)

	var failed atomic.Int32
	c.Intercept(func(context.Context, recordingcloud.Call) error {
		failed.Add(1)
		return errors.New("instance not found in the cache of a failing API")
	})
	s.Await(t, "two failed lookups", func() error { return same(true, failed.Load() >= 2) })
	during, err := s.Peering.PeerEndpoints(namespace).Get(t.Context(), "db-1", metav1.GetOptions{})
	framework.Must(t, errors.Join(err, same(settled, during)))
	c.Intercept(nil)

	c.SetInstance(id, recordingcloud.Instance{Stopped: true})
	s.awaitPeer(t, "db-1", "Ready=False/InstanceGone")
	c.SetInstance(id, recordingcloud.Instance{Zone: "a", Region: "r", Type: "large"})
	s.awaitInstance(t, "db-1", &v1alpha1.InstanceStatus{Zone: "a", Region: "r", Type: "large"})
	s.awaitPeer(t, "db-1", "Ready=True/Ready")
	c.Terminate(id)
	s.awaitPeer(t, "db-1", "Ready=False/InstanceGone")
	s.patchPeer(t, "db-1", `{"spec": {"providerID": null}}`)
	s.awaitInstance(t, "db-1", nil)
}
