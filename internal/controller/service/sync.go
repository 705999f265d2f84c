package service

import (
	"cmp"
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/cloud-provider/service/helpers"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// step is the next action for a Service and its binding.
type step int

const (
	stepNothing step = iota
	// stepEnsure makes the binding match the Service, and reports on it.
	stepEnsure
	// stepRemove deletes the binding, and then clears the Service's status and finalizer.
	stepRemove
	// stepHandOver deletes the binding but leaves the balancer to another controller.
	stepHandOver
	// stepCleanUpWithoutBinding is for a Service that wants no balancer and has no binding,
	// but still has the load balancer finalizer.
	stepCleanUpWithoutBinding
)

// decide chooses the next step. service or binding is nil if it does not exist. handled means
// that this term has handled the Service before.
func (s scope) decide(service *corev1.Service, binding *v1alpha1.LBBinding, handled bool) step {
	wanted := service != nil && wantsBalancer(service)
	if binding != nil && binding.Spec.Service != nil {
		switch {
		case binding.DeletionTimestamp != nil, !wanted, binding.Spec.Service.UID != service.UID,
			binding.Annotations[classAnnotation] != classOf(service):
			return stepRemove
		case !s.handles(service) && !s.keeps(service, binding):
			return stepHandOver
		}
		return stepEnsure
	}
	switch {
	case service == nil:
		return stepNothing
	case wanted && s.handles(service):
		return stepEnsure
	case !wanted && helpers.HasLBFinalizer(service) && (handled || s.handles(service)):
		return stepCleanUpWithoutBinding
	}
	return stepNothing
}

func wantsBalancer(service *corev1.Service) bool {
	return service.Spec.Type == corev1.ServiceTypeLoadBalancer && service.DeletionTimestamp == nil
}

func (c *Controller) sync(ctx context.Context, name cache.ObjectName) error {
	// A lister's only error is NotFound, which comes with nil.
	service, _ := corelisters.NewServiceLister(c.services.GetIndexer()).Services(name.Namespace).Get(name.Name)
	binding, _ := c.Bindings.Lister().LBBindings(name.Namespace).Get(bindingPrefix + name.Name)
	providers, _ := c.Providers.Lister().List(labels.Everything())
	scope, handled := c.scopeWith(providers), service != nil && c.handled(service)

	next := scope.decide(service, binding, handled)
	if next != stepNothing && (next != stepEnsure || binding == nil) {
		// A new binding's provider cannot be changed, and a hand-over cannot be undone.
		var err error
		if scope, err = c.liveScope(ctx); err != nil {
			return err
		}
		next = scope.decide(service, binding, handled)
	}
	if next != stepNothing && next != stepEnsure {
		// Deleting a balancer loses its address, so confirm with the API server first. After a
		// change of leader, the cached Service can be older than the binding.
		var err error
		service, err = c.HostCluster.CoreV1().Services(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			service = nil
		} else if err != nil {
			return err
		}
		next = scope.decide(service, binding, handled)
	}

	var err error
	switch next {
	case stepNothing:
		c.forget(name)
	case stepEnsure:
		err = c.ensure(ctx, scope, service, binding)
	case stepRemove:
		err = c.remove(ctx, scope, service, binding)
	case stepHandOver:
		err = c.handOver(ctx, binding)
	case stepCleanUpWithoutBinding:
		err = c.cleanUpWithoutBinding(ctx, scope, service, binding)
	}
	if err != nil && service != nil && !isStaleCacheError(err) {
		c.events.Eventf(service, corev1.EventTypeWarning, eventSyncFailed, "Cannot sync the load balancer: %v", err)
	}
	return err
}

func (c *Controller) ensure(ctx context.Context, scope scope, service *corev1.Service, binding *v1alpha1.LBBinding) error {
	if binding != nil && binding.Spec.Service == nil {
		return fmt.Errorf("LBBinding %s was not made for this Service; delete it or rename the Service", binding.Name)
	}
	state := c.stateOf(service)
	warnings := annotationWarnings(service)
	if binding != nil {
		warnings = append(warnings, scope.providerWarnings(service, binding)...)
	}
	c.recordWarnings(service, state, warnings)
	spec, err := specFor(service)
	if err != nil {
		return err
	}
	if binding != nil {
		spec.Provider = binding.Spec.Provider
	} else if spec.Provider, err = scope.providerFor(service); err != nil {
		return err
	}
	if scope.pooled.Has(cmp.Or(spec.Provider, scope.defaultProvider)) {
		if err := completeForPool(service, &spec); err != nil {
			return err
		}
	}
	current := binding != nil && equality.Semantic.DeepEqual(&spec, &binding.Spec)
	if !current && state.announcedHash != spec.Service.SpecHash {
		state.announcedHash = spec.Service.SpecHash
		c.events.Eventf(service, corev1.EventTypeNormal, eventEnsuring, "Setting up the load balancer through LBBinding %s%s", bindingPrefix, service.Name)
	}
	// Add the finalizer first, so that the Service cannot disappear while its balancer exists.
	if service, err = c.addFinalizer(ctx, service); err != nil {
		return err
	}

	bindings := c.Client.PeeringV1alpha1().LBBindings(service.Namespace)
	switch {
	case binding == nil:
		_, err = bindings.Create(ctx, newBinding(service, spec), metav1.CreateOptions{})
	case !current:
		binding = binding.DeepCopy()
		binding.Spec = spec
		_, err = bindings.Update(ctx, binding, metav1.UpdateOptions{})
	default:
		err = c.report(ctx, service, binding, state)
	}
	return err
}

func (c *Controller) report(ctx context.Context, service *corev1.Service, binding *v1alpha1.LBBinding, state *serviceState) error {
	now := summarize(binding)
	// Leave the status alone until the provider has applied a spec. A previous controller may
	// have set it, and clients depend on it.
	if binding.Status.AppliedSpec != nil && !now.implementedElsewhere {
		if err := c.setStatus(ctx, service, statusFor(binding)); err != nil {
			return err
		}
	}
	if state.announcedHash == "" && state.reported == (bindingSummary{}) && now.programmed {
		// An earlier leader has already recorded these Events. Repeat only the node port
		// warning, because that leader may have run a release without it.
		state.reported = now
		state.reported.nodePortWarning = ""
	}
	c.recordEvents(service, state, now)
	return nil
}
