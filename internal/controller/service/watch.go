package service

import (
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/tools/cache"
	"k8s.io/cloud-provider/service/helpers"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// onlyGainedFinalizer recognizes the update caused by addFinalizer. That update arrives before
// the new binding is in the cache, so a sync would try to create the binding again.
func onlyGainedFinalizer(before, after *corev1.Service) bool {
	return !helpers.HasLBFinalizer(before) && helpers.HasLBFinalizer(after) &&
		before.UID == after.UID && after.DeletionTimestamp == nil &&
		equality.Semantic.DeepEqual(before.Annotations, after.Annotations) &&
		equality.Semantic.DeepEqual(&before.Spec, &after.Spec)
}

func onlyBackendsDiffer(before, after *v1alpha1.LBBinding) bool {
	if after.Spec.Service == nil || before.UID != after.UID || before.Generation != after.Generation || after.DeletionTimestamp != nil {
		return false
	}
	was, is := summarize(before), summarize(after)
	was.backends = is.backends
	return was == is && equality.Semantic.DeepEqual(before.Status.Ingress, after.Status.Ingress)
}

// claimsDiffer reports whether a change to an LBProvider can matter to a Service.
func claimsDiffer(before, after *v1alpha1.LBProvider) bool {
	return before.UID != after.UID || !before.DeletionTimestamp.Equal(after.DeletionTimestamp) ||
		before.Labels[v1alpha1.LabelMirror] != after.Labels[v1alpha1.LabelMirror] ||
		before.Spec.Default != after.Spec.Default || before.Spec.LoadBalancerClass != after.Spec.LoadBalancerClass ||
		(len(before.Spec.Addresses) == 0) != (len(after.Spec.Addresses) == 0)
}

func (c *Controller) enqueueLoadBalancers() {
	for _, service := range c.services.GetStore().List() {
		if service.(*corev1.Service).Spec.Type == corev1.ServiceTypeLoadBalancer {
			c.enqueueService(service)
		}
	}
}

func (c *Controller) enqueueService(service any) {
	if name, err := cache.DeletionHandlingObjectToName(service); err == nil {
		c.queue.Add(name)
	}
}

func (c *Controller) enqueueBinding(binding any, delay time.Duration) {
	name, err := cache.DeletionHandlingObjectToName(binding)
	if service, ok := strings.CutPrefix(name.Name, bindingPrefix); ok && err == nil {
		c.queue.AddAfter(cache.NewObjectName(name.Namespace, service), delay)
	}
}
