package service

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// remove deletes a Service's binding, one step for each change to the binding. The balancer is
// deleted first, then the Service's status and finalizer are cleared, and last the binding's
// own finalizer is removed.
func (c *Controller) remove(ctx context.Context, scope scope, service *corev1.Service, binding *v1alpha1.LBBinding) error {
	if service != nil && service.UID != binding.Spec.Service.UID {
		service = nil
	}
	if binding.DeletionTimestamp == nil {
		return c.deleteBinding(ctx, binding)
	}
	retained := binding.Spec.DeletionPolicy == v1alpha1.DeletionPolicyRetain
	if service != nil && !retained {
		c.recordEvents(service, c.stateOf(service), summarize(binding))
	}
	if slices.Contains(binding.Finalizers, v1alpha1.FinalizerLoadBalancer) || !slices.Contains(binding.Finalizers, bindingFinalizer) {
		return nil
	}
	if service != nil && !retained {
		// If the Service is a LoadBalancer again under another class, the status belongs to that
		// class's controller.
		keepStatus := wantsBalancer(service) && !scope.handles(service) && binding.Annotations[classAnnotation] != classOf(service)
		if err := c.clearStatusAndFinalizer(ctx, service, keepStatus); err != nil {
			return err
		}
		c.events.Event(service, corev1.EventTypeNormal, eventDeleted, "The load balancer is gone")
	}
	binding = binding.DeepCopy()
	binding.Finalizers = slices.DeleteFunc(binding.Finalizers, func(f string) bool { return f == bindingFinalizer })
	_, err := c.Client.PeeringV1alpha1().LBBindings(binding.Namespace).Update(ctx, binding, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}

// handOver deletes the binding but retains its balancer, for the controller that handles the
// Service next.
func (c *Controller) handOver(ctx context.Context, binding *v1alpha1.LBBinding) error {
	binding = binding.DeepCopy()
	binding.Spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain
	binding, err := c.Client.PeeringV1alpha1().LBBindings(binding.Namespace).Update(ctx, binding, metav1.UpdateOptions{})
	if err != nil {
		return ignoreNotFound(err)
	}
	return c.deleteBinding(ctx, binding)
}

// cleanUpWithoutBinding handles a Service that was deleted, or changed its type, before it had
// a binding. A previous controller may have created a balancer for it, and this server deletes
// balancers only by deleting bindings. So it creates a binding, which remove then deletes.
// unrelated is a user's binding that already has the name, or nil.
func (c *Controller) cleanUpWithoutBinding(ctx context.Context, scope scope, service *corev1.Service, unrelated *v1alpha1.LBBinding) error {
	var cause string
	switch provider, err := scope.providerFor(service); {
	case unrelated != nil:
		cause = "another LBBinding has its name"
	case err != nil:
		cause = err.Error()
	default:
		// Ignore the error: the balancer can be found even with an invalid spec.
		spec, _ := specFor(service)
		spec.Provider, spec.Addresses, spec.SourceRanges, spec.HealthCheck, spec.ProxyProtocol = provider, nil, nil, nil, nil
		// Select no Nodes, in case a provider applies the binding before it is deleted.
		spec.NodeSelector.MatchExpressions = []metav1.LabelSelectorRequirement{
			{Key: corev1.LabelHostname, Operator: metav1.LabelSelectorOpExists},
			{Key: corev1.LabelHostname, Operator: metav1.LabelSelectorOpDoesNotExist},
		}
		if len(spec.Ports) == 0 {
			spec.Ports = []v1alpha1.BindingPort{{Port: 1}}
		}
		_, err := c.Client.PeeringV1alpha1().LBBindings(service.Namespace).Create(ctx, newBinding(service, spec), metav1.CreateOptions{})
		// Retry other errors. These can be permanent: they come from validation, a policy, a
		// webhook, a quota or a terminating namespace.
		if !apierrors.IsInvalid(err) && !apierrors.IsForbidden(err) && !apierrors.IsBadRequest(err) {
			return err
		}
		cause = err.Error()
	}
	c.events.Event(service, corev1.EventTypeWarning, eventDeleteFailed,
		"A load balancer that another controller made for this Service is not deleted, because the Service cannot have an LBBinding: "+cause)
	return c.clearStatusAndFinalizer(ctx, service, false)
}

func (c *Controller) deleteBinding(ctx context.Context, binding *v1alpha1.LBBinding) error {
	return ignoreNotFound(c.Client.PeeringV1alpha1().LBBindings(binding.Namespace).Delete(ctx, binding.Name,
		metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(binding.UID))}))
}

func ignoreNotFound(err error) error {
	return utilerrors.FilterOut(err, apierrors.IsNotFound)
}
