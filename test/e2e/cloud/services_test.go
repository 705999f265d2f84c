//go:build e2e

package cloud_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/cloud-provider/service/helpers"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

const class = "example.com/peer"

func newServiceWithClass(name string) *corev1.Service {
	service := newService(name)
	service.Spec.LoadBalancerClass = new(class)
	return service
}

func TestCloudServesServicesAndNodes(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	// Create the Node first. A balancer that is created without a Node gets extra Events.
	c.createNode(t, newNode(1))
	s := c.cloud.startServer(t, framework.ServerOptions{Kube: c.KubeAPIServer, Flags: []string{"--load-balancer-class=" + class}})

	t.Run("the finalizer spans the balancer's life", func(t *testing.T) {
		var checked atomic.Int32
		c.cloud.Intercept(func(_ context.Context, call recordingcloud.Call) error {
			if service, err := c.service(t, "web"); err != nil || !helpers.HasLBFinalizer(service) {
				t.Errorf("%s of a Service without the finalizer (error: %v)", call.Verb, err)
			}
			checked.Add(1)
			return nil
		})
		defer c.cloud.Intercept(nil)
		service := c.createService(t, newServiceWithClass("web"))
		c.awaitAddress(t, "web")
		if binding := s.awaitBinding(t, "service-web", "Ready=True/Ready"); !metav1.IsControlledBy(binding, service) {
			t.Errorf("the binding's owners are %+v", binding.OwnerReferences)
		}
		c.deleteService(t, "web")
		c.awaitNoService(t, "web")
		s.awaitNoBinding(t, "service-web")
		c.awaitEvent(t, "web", "DeletedLoadBalancer")
		framework.Must(t, errors.Join(
			same([]string{"EnsuringLoadBalancer", "EnsuredLoadBalancer", "DeletingLoadBalancer", "DeletedLoadBalancer"}, c.events(t, "web")),
			same(0, len(c.cloud.Balancers())), same(true, checked.Load() >= 2)))
	})

	t.Run("a new UID or type cleans up", func(t *testing.T) {
		c.createService(t, newServiceWithClass("shop"))
		first := c.awaitAddress(t, "shop")
		s.Freeze(t)
		c.editService(t, "shop", func(s *corev1.Service) { s.Finalizers = nil })
		c.deleteService(t, "shop")
		c.createService(t, newServiceWithClass("shop"))
		s.Resume(t)
		if c.awaitAddress(t, "shop") == first {
			t.Error("the new Service has the old one's balancer")
		}
		c.editService(t, "shop", func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeClusterIP })
		s.awaitNoBinding(t, "service-shop")
		service, err := c.service(t, "shop")
		framework.Must(t, errors.Join(err, same(nil, service.Finalizers), same(0, len(c.cloud.Balancers()))))
	})

	t.Run("a binding cannot impersonate a Service", func(t *testing.T) {
		service := c.createService(t, newServiceWithClass("bank"))
		address := c.awaitAddress(t, "bank")
		impostor := newBinding("impostor")
		impostor.OwnerReferences = s.awaitBinding(t, "service-bank", "Ready=True/Ready").OwnerReferences
		impostor.Spec.Service = &v1alpha1.ServiceOrigin{Name: service.Name, UID: service.UID}
		if _, err := s.Peering.LBBindings(namespace).Create(t.Context(), impostor, metav1.CreateOptions{}); !apierrors.IsForbidden(err) {
			t.Errorf("setting spec.service: got %v, want Forbidden", err)
		}
		impostor.Spec.Service = nil
		s.createBinding(t, impostor)
		if c.cloud.awaitNodes(t, "impostor.lbbinding").Service.UID == service.UID {
			t.Error("the cloud saw the Service's UID")
		}
		s.deleteBinding(t, "impostor")
		framework.Must(t, same(address, c.awaitAddress(t, "bank")))
	})

	t.Run("a selector picks Nodes, whose routine updates cost nothing", func(t *testing.T) {
		const service = "edge.lbbinding"
		binding := newBinding("edge")
		binding.Spec.PeerSelector, binding.Spec.NodeSelector = nil, &metav1.LabelSelector{MatchLabels: map[string]string{"pool": "edge"}}
		binding.Spec.Ports[0].TargetPort = new(intstr.FromInt32(443))
		for n := 2; n <= 3; n++ {
			node := newNode(n)
			node.Labels, node.Finalizers = binding.Spec.NodeSelector.MatchLabels, []string{"example.com/keep"}
			c.createNode(t, node)
		}
		s.createBinding(t, binding)
		c.cloud.awaitNodes(t, service, "node-2", "node-3")

		seen := len(c.cloud.Records())
		for n := range 10 {
			c.patchNode(t, "node-2", fmt.Sprintf(`{"status": {"conditions": [{"type": "Ready", "status": "True", "message": "%d"}]}}`, n), "status")
		}
		c.deleteNode(t, "node-3")
		c.cloud.awaitNodes(t, service, "node-2")
		calls := slices.DeleteFunc(c.cloud.Records()[seen:], func(r recordingcloud.Record) bool { return r.Service != service })
		framework.Must(t, same([]recordingcloud.Record{{Verb: recordingcloud.Update, Service: service, Nodes: 1}}, calls))
	})

	t.Run("a peer's instance is that of its Node", func(t *testing.T) {
		peer := newPeer(1)
		peer.Spec.NodeName = "node-4"
		s.createPeer(t, peer)
		c.cloud.SetInstance(newNode(4).Spec.ProviderID, recordingcloud.Instance{Zone: "b"})
		c.createNode(t, newNode(4))
		s.awaitInstance(t, "db-1", &v1alpha1.InstanceStatus{Zone: "b"})
		s.patchPeer(t, "db-1", `{"spec": {"nodeName": "elsewhere"}}`)
		s.awaitInstance(t, "db-1", nil)
	})

	t.Run("moving from a cloud controller manager and back keeps the balancer", func(t *testing.T) {
		stopUpstream := c.startUpstream(t)
		for _, name := range []string{"old", "doomed"} {
			c.createService(t, newService(name))
			c.awaitAddress(t, name)
		}
		address := c.awaitAddress(t, "old")
		framework.Consistently(t, 200*time.Millisecond, "an unclassed Service to be left alone", func() error {
			return gone(s.Peering.LBBindings(namespace).Get(t.Context(), "service-old", metav1.GetOptions{}))
		})
		stopUpstream()
		c.deleteService(t, "doomed")

		s.SetFlags("--handle-unclassed-services=true")
		s.Restart(t)
		s.awaitBinding(t, "service-old", "Ready=True/Ready")
		framework.Must(t, same(address, c.awaitAddress(t, "old")))
		c.awaitNoService(t, "doomed")
		if _, err := c.cloud.balancer("doomed"); err == nil {
			t.Error("a Service that was deleted between the two controllers left its balancer")
		}

		s.RemoveFlag("--handle-unclassed-services")
		s.RemoveFlag("--load-balancer-class")
		s.Restart(t)
		s.awaitNoBinding(t, "service-old")
		framework.Must(t, errors.Join(same(address, c.awaitAddress(t, "old")), same(0, c.cloud.count(recordingcloud.Delete, "old"))))
	})
}
