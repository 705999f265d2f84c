package service

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cloud-provider/service/helpers"
)

// Every write goes to the status subresource, which takes finalizers too, so the
// server needs no right to change a Service's spec. Each carries a resourceVersion,
// and so cannot land on a newer Service of the same name.

// hold returns the Service with its finalizer on.
func (c *Controller) hold(ctx context.Context, service *corev1.Service) (*corev1.Service, error) {
	if helpers.HasLBFinalizer(service) {
		return service, nil
	}
	service = service.DeepCopy()
	service.Finalizers = append(service.Finalizers, helpers.LoadBalancerCleanupFinalizer)
	return c.Host.CoreV1().Services(service.Namespace).UpdateStatus(ctx, service, metav1.UpdateOptions{})
}

func (c *Controller) setStatus(ctx context.Context, service *corev1.Service, status corev1.LoadBalancerStatus) error {
	if helpers.LoadBalancerStatusEqual(&service.Status.LoadBalancer, &status) {
		return nil
	}
	service = service.DeepCopy()
	service.Status.LoadBalancer = status
	_, err := c.Host.CoreV1().Services(service.Namespace).UpdateStatus(ctx, service, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}

// setReleased clears the status and the finalizer in one write.
func (c *Controller) setReleased(ctx context.Context, service *corev1.Service) error {
	released := service.DeepCopy()
	released.Finalizers = slices.DeleteFunc(released.Finalizers, func(f string) bool { return f == helpers.LoadBalancerCleanupFinalizer })
	// One that has come back under another class has that controller's status.
	if !wantsBalancer(service) || c.handles(service) {
		released.Status.LoadBalancer = corev1.LoadBalancerStatus{}
	}
	if len(released.Finalizers) == len(service.Finalizers) && helpers.LoadBalancerStatusEqual(&released.Status.LoadBalancer, &service.Status.LoadBalancer) {
		return nil
	}
	_, err := c.Host.CoreV1().Services(service.Namespace).UpdateStatus(ctx, released, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}
