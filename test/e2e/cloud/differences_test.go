//go:build e2e

package cloud_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/cloud-provider/api"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

// testDifferences asserts both sides of each row of the table in docs/loadbalancer-services.md.
func testDifferences(t *testing.T, p *clusterPair) {
	p.both(t, func(t *testing.T, c cluster) {
		c.createNode(t, newNode(1))
		c.createNode(t, newNode(2))
	})
	createAndAwait := func(t *testing.T, name string) {
		p.both(t, func(t *testing.T, c cluster) {
			c.createService(t, newService(name))
			c.awaitAddress(t, name)
			c.cloud.awaitNodes(t, name, "node-1", "node-2")
		})
	}
	// onlyOurs waits until our balancer passes the check, and then asserts that upstream's
	// keeps failing it.
	onlyOurs := func(t *testing.T, name string, check func(recordingcloud.Balancer) bool) {
		t.Helper()
		passes := func(c cluster) bool {
			balancer, err := c.cloud.balancer(name)
			return err == nil && check(balancer)
		}
		framework.Eventually(t, "our balancer to follow", func() error { return same(true, passes(p.ours)) })
		framework.Consistently(t, 200*time.Millisecond, "upstream's not to follow", func() error { return same(false, passes(p.upstream)) })
	}
	failOnce := func(t *testing.T, c cluster, service string, verb recordingcloud.Verb, failure error) {
		var once sync.Once
		c.cloud.Intercept(func(_ context.Context, call recordingcloud.Call) (err error) {
			if call.Verb == verb && call.Service.Name == service {
				once.Do(func() { err = failure })
			}
			return err
		})
		t.Cleanup(func() { c.cloud.Intercept(nil) })
	}
	expectEvent := func(t *testing.T, c cluster, service, reason string, want bool) {
		t.Helper()
		if events := c.events(t, service); slices.Contains(events, reason) != want {
			t.Errorf("events are %v; want %s among them: %v", events, reason, want)
		}
	}
	provisioning := api.NewRetryError("provisioning", 100*time.Millisecond)

	createAndAwait(t, "web")
	t.Run("a Node's address", func(t *testing.T) {
		p.both(t, func(t *testing.T, c cluster) {
			c.patchNode(t, "node-1", `{"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.101"}]}}`, "status")
		})
		onlyOurs(t, "web", func(b recordingcloud.Balancer) bool {
			return slices.ContainsFunc(b.Nodes, func(n *corev1.Node) bool { return n.Status.Addresses[0].Address == "192.0.2.101" })
		})
	})
	t.Run("any field of the spec", func(t *testing.T) {
		p.both(t, func(t *testing.T, c cluster) {
			c.editService(t, "web", func(s *corev1.Service) { s.Spec.Selector = map[string]string{"app": "web"} })
		})
		onlyOurs(t, "web", func(b recordingcloud.Balancer) bool { return b.Service.Spec.Selector != nil })
	})
	t.Run("the autoscaler's taint", func(t *testing.T) {
		p.both(t, func(t *testing.T, c cluster) { c.patchNode(t, "node-2", autoscalerTaint) })
		onlyOurs(t, "web", func(b recordingcloud.Balancer) bool { return len(b.Nodes) == 1 })
		p.both(t, func(t *testing.T, c cluster) {
			c.patchNode(t, "node-2", `{"spec": {"taints": null}}`)
			c.cloud.awaitNodes(t, "web", "node-1", "node-2")
		})
	})
	t.Run("RetryError on update", func(t *testing.T) {
		ensures := func(c cluster) int { return c.cloud.count(recordingcloud.Ensure, "web") }
		upstream, ours := ensures(p.upstream), ensures(p.ours)
		p.both(t, func(t *testing.T, c cluster) {
			failOnce(t, c, "web", recordingcloud.Update, provisioning)
			c.createNode(t, newNode(3))
			c.cloud.awaitNodes(t, "web", "node-1", "node-2", "node-3")
			c.deleteNode(t, "node-3")
			c.cloud.awaitNodes(t, "web", "node-1", "node-2")
		})
		framework.Must(t, same([]int{upstream + 1, ours}, []int{ensures(p.upstream), ensures(p.ours)}))
		p.upstream.awaitEvent(t, "web", "UpdateLoadBalancerFailed")
		expectEvent(t, p.ours, "web", "UpdateLoadBalancerFailed", false)
	})
	t.Run("RetryError on ensure and delete", func(t *testing.T) {
		for name, verb := range map[string]recordingcloud.Verb{"slow-start": recordingcloud.Ensure, "slow-end": recordingcloud.Delete} {
			p.both(t, func(t *testing.T, c cluster) { failOnce(t, c, name, verb, provisioning) })
			createAndAwait(t, name)
			p.both(t, func(t *testing.T, c cluster) { c.deleteService(t, name) })
			p.upstream.awaitEvent(t, name, "SyncLoadBalancerFailed")
			p.ours.awaitEvent(t, name, "DeletedLoadBalancer")
			framework.Must(t, same([]string{"EnsuringLoadBalancer", "EnsuredLoadBalancer", "DeletingLoadBalancer", "DeletedLoadBalancer"}, p.ours.events(t, name)))
		}
	})
	t.Run("a wrapped ImplementedElsewhere", func(t *testing.T) {
		p.both(t, func(t *testing.T, c cluster) {
			failOnce(t, c, "other", recordingcloud.Ensure, fmt.Errorf("type: %w", cloudprovider.ImplementedElsewhere))
			c.createService(t, newService("other"))
		})
		p.upstream.awaitEvent(t, "other", "SyncLoadBalancerFailed")
		p.server.awaitBinding(t, "service-other", "Accepted=False/ImplementedElsewhere")
		p.ours.deleteService(t, "other")
		p.ours.awaitEvent(t, "other", "DeletedLoadBalancer")
		expectEvent(t, p.ours, "other", "SyncLoadBalancerFailed", false)
	})
	t.Run("deleting what Get does not find", func(t *testing.T) {
		createAndAwait(t, "half")
		p.both(t, func(t *testing.T, c cluster) {
			c.cloud.Lose(c.cloud.awaitNodes(t, "half", "node-1", "node-2").Name)
			c.deleteService(t, "half")
			c.awaitNoService(t, "half")
		})
		deleted := func(c cluster) bool { return c.cloud.count(recordingcloud.Delete, "half") > 0 }
		framework.Must(t, same([]bool{false, true}, []bool{deleted(p.upstream), deleted(p.ours)}))
	})
	t.Run("a Service that cannot be converted to a binding", func(t *testing.T) {
		service := newService("typo")
		service.Spec.LoadBalancerIP = "lb.example.com"
		p.both(t, func(t *testing.T, c cluster) { c.createService(t, service) })
		p.upstream.cloud.awaitNodes(t, "typo", "node-1", "node-2")
		p.ours.awaitEvent(t, "typo", "SyncLoadBalancerFailed")
		framework.Must(t, same(0, p.ours.cloud.count(recordingcloud.Ensure, "typo")))
	})
	t.Run("drift", func(t *testing.T) {
		p.server.SetFlags("--resync-period=1s")
		ensures := p.ours.cloud.count(recordingcloud.Ensure, "web")
		p.server.Restart(t)
		framework.Eventually(t, "the call that a start makes", func() error {
			return same(true, p.ours.cloud.count(recordingcloud.Ensure, "web") > ensures+1)
		})
		p.both(t, func(t *testing.T, c cluster) { c.cloud.Lose(c.cloud.awaitNodes(t, "web", "node-1", "node-2").Name) })
		onlyOurs(t, "web", func(recordingcloud.Balancer) bool { return true })
		p.ours.awaitAddress(t, "web")
	})
}
