//go:build e2e

package cloud_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/util/retry"
	servicecontroller "k8s.io/cloud-provider/controllers/service"
	"k8s.io/component-base/featuregate"
	controllermetrics "k8s.io/component-base/metrics/prometheus/controllers"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func init() {
	// The service controller logs every step of its work.
	klog.SetLogger(logr.Discard())
}

// cluster is a kube-apiserver and the cloud account that goes with it.
type cluster struct {
	*framework.KubeAPIServer
	cloud cloud
}

func startCluster(t *testing.T) cluster {
	return cluster{framework.StartKubeAPIServer(t, framework.KubeOptions{}), startCloud(t)}
}

// startUpstream runs Kubernetes' service controller until stop is called or the test ends.
func (c cluster) startUpstream(t *testing.T) (stop func()) {
	factory := informers.NewSharedInformerFactory(c.Kube, 0)
	controller, err := servicecontroller.New(c.cloud.Provider(), c.Kube, factory.Core().V1().Services(), factory.Core().V1().Nodes(),
		"prod", featuregate.NewFeatureGate())
	framework.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	factory.Start(ctx.Done())
	var running sync.WaitGroup
	running.Go(func() { controller.Run(ctx, 1, controllermetrics.NewControllerManagerMetrics("e2e")) })
	return func() {
		cancel()
		running.Wait()
	}
}

func newService(name string) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, Ports: []corev1.ServicePort{{Name: "a", Port: 80}}},
	}
}

func newNode(n int) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("node-", n)},
		Spec:       corev1.NodeSpec{ProviderID: fmt.Sprintf("%s://i-%d", recordingcloud.Name, n)},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: fmt.Sprint("192.0.2.", n)}}},
	}
}

func (c cluster) createService(t *testing.T, service *corev1.Service) *corev1.Service {
	t.Helper()
	created, err := c.Kube.CoreV1().Services(namespace).Create(t.Context(), service, metav1.CreateOptions{})
	framework.Must(t, err)
	return created
}

func (c cluster) service(t *testing.T, name string) (*corev1.Service, error) {
	return c.Kube.CoreV1().Services(namespace).Get(t.Context(), name, metav1.GetOptions{})
}

func (c cluster) editService(t *testing.T, name string, edit func(*corev1.Service)) {
	t.Helper()
	backoff := retry.DefaultRetry
	backoff.Steps = 50
	framework.Must(t, retry.RetryOnConflict(backoff, func() error {
		service, err := c.service(t, name)
		if err == nil {
			edit(service)
			_, err = c.Kube.CoreV1().Services(namespace).Update(t.Context(), service, metav1.UpdateOptions{})
		}
		return err
	}))
}

func (c cluster) deleteService(t *testing.T, name string) {
	t.Helper()
	framework.Must(t, c.Kube.CoreV1().Services(namespace).Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func (c cluster) awaitNoService(t *testing.T, name string) {
	t.Helper()
	framework.Eventually(t, "Service "+name+" to go", func() error { return gone(c.service(t, name)) })
}

// awaitAddress waits until a Service shows the address of a balancer made under its UID.
func (c cluster) awaitAddress(t *testing.T, name string) (address string) {
	t.Helper()
	framework.Eventually(t, "the address of Service "+name, func() error {
		service, err := c.service(t, name)
		if err != nil {
			return err
		}
		balancer, err := c.cloud.balancer(name)
		if err != nil {
			return err
		}
		address = balancer.Status.Ingress[0].IP
		if balancer.Service.UID != service.UID {
			return fmt.Errorf("the balancer is that of %s, not %s", balancer.Service.UID, service.UID)
		}
		return same([]corev1.LoadBalancerIngress{{IP: address, IPMode: new(corev1.LoadBalancerIPModeVIP)}}, service.Status.LoadBalancer.Ingress)
	})
	return address
}

func (c cluster) createNode(t *testing.T, node *corev1.Node) {
	t.Helper()
	_, err := c.Kube.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (c cluster) patchNode(t *testing.T, name, patch string, subresources ...string) {
	t.Helper()
	_, err := c.Kube.CoreV1().Nodes().Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresources...)
	framework.Must(t, err)
}

func (c cluster) deleteNode(t *testing.T, name string) {
	t.Helper()
	framework.Must(t, c.Kube.CoreV1().Nodes().Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func (c cluster) events(t *testing.T, service string) []string {
	t.Helper()
	return c.Events(t, "Service", namespace, service)
}

func (c cluster) awaitEvent(t *testing.T, service, reason string) {
	t.Helper()
	c.AwaitEvent(t, "Service", namespace, service, reason)
}
