package binding

import (
	"context"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// countsDelay gathers a burst of membership changes into one write for each
// binding, and keeps those writes from competing with the calls to providers.
const countsDelay = 500 * time.Millisecond

// publish hands an outcome to the workers that write status.
func (c *Controller) publish(e *entry, o *outcome) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.binding == nil {
		return
	}
	was := e.outcome
	e.outcome = o
	c.config.Metrics.moveBinding(was, o)
	if o.refusal != nil && o.refusal.Reason == v1alpha1.ReasonConflict {
		c.conflicted.Insert(e)
	} else {
		c.conflicted.Delete(e)
	}
	switch {
	case !onlyCountsDiffer(was, o):
		c.reports.Add(e.key)
	case !e.reportDelayed:
		e.reportDelayed = true
		c.reports.AddAfter(e.key, countsDelay)
	}
}

func onlyCountsDiffer(a, b *outcome) bool {
	healthy := func(o *outcome) bool { return o != nil && o.applied != nil && o.refusal == nil && o.failure == nil }
	return healthy(a) && healthy(b) && a.generation == b.generation && a.applied.Kept == b.applied.Kept && a.applied.Adopted == b.applied.Adopted &&
		a.applied.AnyReady() == b.applied.AnyReady() && reflect.DeepEqual(&a.applied.Status, &b.applied.Status)
}

// report writes a binding's status if it has changed.
func (c *Controller) report(ctx context.Context, key cache.ObjectName) error {
	var binding *v1alpha1.LBBinding
	var o *outcome
	c.mu.Lock()
	if e := c.entries[key]; e != nil {
		binding, o, e.reportDelayed = e.binding, e.outcome, false
	}
	c.mu.Unlock()
	if o == nil {
		return nil
	}
	updated := *binding
	updated.Status = o.status(&binding.Status, metav1.Now())
	if equality.Semantic.DeepEqual(&updated.Status, &binding.Status) {
		return nil
	}
	err := write(ctx, c, "Cannot write status", c.config.Client.PeeringV1alpha1().LBBindings(key.Namespace).UpdateStatus, &updated)
	// The events of a Service's binding go on the Service, from the service controller.
	if err == nil && binding.Spec.Service == nil {
		recordTransitions(c.config.Events, binding, &updated.Status)
	}
	return err
}

// recordTransitions records an event for each change in the reason of Ready or Degraded.
// Accepted and Programmed need none, because Ready repeats their reasons.
func recordTransitions(events record.EventRecorder, binding *v1alpha1.LBBinding, written *v1alpha1.LBBindingStatus) {
	find := func(status *v1alpha1.LBBindingStatus, kind string) metav1.Condition {
		return ptr.Deref(meta.FindStatusCondition(status.Conditions, kind), metav1.Condition{})
	}
	switch was, is := find(&binding.Status, v1alpha1.ConditionReady), find(written, v1alpha1.ConditionReady); is.Reason {
	case was.Reason:
	case v1alpha1.ReasonReady:
		events.Event(binding, corev1.EventTypeNormal, is.Reason, "The balancer is programmed and has a ready backend.")
	case v1alpha1.ReasonPending, v1alpha1.ReasonDeleting:
		events.Event(binding, corev1.EventTypeNormal, is.Reason, is.Message)
	default:
		events.Event(binding, corev1.EventTypeWarning, is.Reason, is.Message)
	}
	switch was, is := find(&binding.Status, v1alpha1.ConditionDegraded), find(written, v1alpha1.ConditionDegraded); is.Reason {
	case was.Reason:
	case "":
		events.Event(binding, corev1.EventTypeNormal, "Recovered", "The balancer is no longer degraded.")
	default:
		events.Event(binding, corev1.EventTypeWarning, is.Reason, is.Message)
	}
}
