package binding

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// remove deals with the balancer of a binding that is being deleted, and then lets the binding go.
func (c *Controller) remove(ctx context.Context, e *entry, binding *v1alpha1.LBBinding) {
	w := &e.work
	finalized := !slices.Contains(binding.Finalizers, v1alpha1.FinalizerLoadBalancer)
	c.mu.Lock()
	applied := e.applied
	// However long this takes, it must hold up the drains of no peers but its own.
	if e.holds.settled = true; finalized {
		e.holds.clear()
	}
	c.mu.Unlock()
	if finalized {
		w.retry = backoff{}
		return
	}
	if time.Now().Before(w.retry.until) {
		return
	}

	switch {
	case w.deleted || binding.Spec.DeletionPolicy == v1alpha1.DeletionPolicyRetain:
		// The provider is not told of a retained balancer, so what it remembers of one stays in memory.
	case e.lane.provider == nil && applied != nil:
		w.refusal = c.unknownProvider(binding)
		w.refusal.Message = "the balancer cannot be removed, because this server has no provider named " + binding.Spec.Provider +
			"; add it to --provider-config, or set spec.deletionPolicy to Retain to leave the balancer behind"
		c.publish(e, binding)
		return
	case e.lane.provider != nil:
		stop := c.announceDeletion(e, binding)
		err := c.deleteBalancer(ctx, e, applied, specsToDelete(&e.lane.provider.Allow, binding, applied, w.adoption != adoptionUnknown))
		stop()
		if err != nil {
			if w.settle(ctx, err); ctx.Err() == nil && !errors.Is(err, errDeposed) {
				c.publish(e, binding)
			}
			return
		}
	}
	w.deleted, w.retry.until = true, time.Time{}
	c.mu.Lock()
	e.holds.clear()
	c.mu.Unlock()
	if err := c.dropFinalizer(ctx, binding); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove the finalizer")
		w.retry.until = time.Now().Add(time.Second)
	}
}

// announceDeletion reports that a deletion has begun, unless stop is called soon:
// one that ends at once should not race with that report. None is made after stop returns.
func (c *Controller) announceDeletion(e *entry, binding *v1alpha1.LBBinding) (stop func()) {
	if e.work.failure != nil {
		// The last attempt's error says more.
		return func() {}
	}
	announced := make(chan struct{})
	timer := time.AfterFunc(time.Second, func() {
		defer close(announced)
		c.publishOutcome(e, &outcome{generation: binding.Generation, deleting: true})
	})
	return func() {
		if !timer.Stop() {
			<-announced
		}
	}
}

// specsToDelete returns the specs that may have made the binding's balancer, the applied one
// first. Delete is called with each, because some clouds find a balancer by its parameters.
// A binding that never passed the allow list gets none: a balancer of its name is not its own.
func specsToDelete(allow *providerconfig.Allow, binding *v1alpha1.LBBinding, applied *v1alpha1.LBBindingSpec, everAllowed bool) []provider.Spec {
	var specs []provider.Spec
	if applied != nil {
		specs = append(specs, providerSpec(applied))
	}
	wanted := providerSpec(&binding.Spec)
	switch {
	case allow.Check(binding.Namespace, &binding.Spec) == nil:
		if applied == nil || !reflect.DeepEqual(wanted, specs[0]) {
			specs = append(specs, wanted)
		}
	case applied == nil && everAllowed:
		// A failed Ensure may have left part of a balancer. A forbidden parameter could name someone else's.
		wanted.Parameters = maps.Clone(wanted.Parameters)
		maps.DeleteFunc(wanted.Parameters, func(key, _ string) bool { return !allow.AllowsParameter(key) })
		specs = append(specs, wanted)
	}
	return specs
}

func (c *Controller) deleteBalancer(ctx context.Context, e *entry, applied *v1alpha1.LBBindingSpec, specs []provider.Spec) error {
	for i, spec := range specs {
		_, err := invoke(ctx, e.lane, call{verb: "delete", balancer: e.ref.ID}, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, e.lane.provider.Delete(ctx, provider.Balancer{Ref: e.ref, Spec: spec})
		})
		// A spec that the provider refuses, and never took, has made nothing.
		if _, refused := errors.AsType[*provider.RefusedError](err); err != nil && (!refused || applied != nil && i == 0) {
			return err
		}
	}
	return nil
}

func (c *Controller) dropFinalizer(ctx context.Context, binding *v1alpha1.LBBinding) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	client := c.config.Client.PeeringV1alpha1().LBBindings(binding.Namespace)
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		current, err := client.Get(ctx, binding.Name, metav1.GetOptions{})
		if err != nil || current.UID != binding.UID {
			return err
		}
		current.Finalizers = slices.DeleteFunc(current.Finalizers, func(name string) bool { return name == v1alpha1.FinalizerLoadBalancer })
		_, err = client.Update(ctx, current, metav1.UpdateOptions{})
		return err
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
