package service

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cloud-provider/service/helpers"
)

// Every write goes to the status subresource, which also accepts finalizers, so the server
// needs no permission to change a Service's spec. Every write has a resourceVersion, so it
// cannot change a recreated Service of the same name.

// addFinalizer adds the load balancer finalizer, and returns the updated Service.
func (c *Controller) addFinalizer(ctx context.Context, service *corev1.Service) (*corev1.Service, error) {
	if helpers.HasLBFinalizer(service) {
		return service, nil
	}
	service = service.DeepCopy()
	service.Finalizers = append(service.Finalizers, helpers.LoadBalancerCleanupFinalizer)
	return c.HostCluster.CoreV1().Services(service.Namespace).UpdateStatus(ctx, service, metav1.UpdateOptions{})
}

func (c *Controller) setStatus(ctx context.Context, service *corev1.Service, status corev1.LoadBalancerStatus) error {
	if helpers.LoadBalancerStatusEqual(&service.Status.LoadBalancer, &status) {
		return nil
	}
	service = service.DeepCopy()
	service.Status.LoadBalancer = status
	_, err := c.HostCluster.CoreV1().Services(service.Namespace).UpdateStatus(ctx, service, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}

// clearStatusAndFinalizer clears both in one write, or with keepStatus only the finalizer.
func (c *Controller) clearStatusAndFinalizer(ctx context.Context, service *corev1.Service, keepStatus bool) error {
	released := service.DeepCopy()
	released.Finalizers = slices.DeleteFunc(released.Finalizers, func(f string) bool { return f == helpers.LoadBalancerCleanupFinalizer })
	if !keepStatus {
		released.Status.LoadBalancer = corev1.LoadBalancerStatus{}
	}
	if len(released.Finalizers) == len(service.Finalizers) && helpers.LoadBalancerStatusEqual(&released.Status.LoadBalancer, &service.Status.LoadBalancer) {
		return nil
	}
	_, err := c.HostCluster.CoreV1().Services(service.Namespace).UpdateStatus(ctx, released, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}
