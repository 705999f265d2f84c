package binding

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// The reasons of the events that do not take theirs from a condition.
const (
	eventBackendFailing = "BackendFailing"
	eventBackendPassing = "BackendPassing"
	eventRecovered      = "Recovered"
)

type event struct{ kind, reason, message string }

// recordEvents logs each event once, and stores it on the binding.
func (c *Controller) recordEvents(ctx context.Context, binding *v1alpha1.LBBinding, events ...event) {
	for _, e := range events {
		if message := bounds.Clip(e.message, bounds.Message); binding.Spec.Service == nil {
			c.config.Events.Event(binding, e.kind, e.reason, message)
		} else {
			// The stored events of a Service's binding go on the Service, from the service controller.
			// This line has the form of those that Config.Events logs.
			klog.FromContext(ctx).Info("Event occurred", "object", klog.KObj(binding), "kind", "LBBinding", "type", e.kind, "reason", e.reason, "message", message)
		}
	}
}

func conditionOf(status *v1alpha1.LBBindingStatus, kind string) metav1.Condition {
	return ptr.Deref(meta.FindStatusCondition(status.Conditions, kind), metav1.Condition{})
}

// statusEvents has an event for each change in the reason of Ready or Degraded that writing
// an outcome has made. Accepted and Programmed need none, because Ready repeats their reasons.
func statusEvents(o *outcome, old, written *v1alpha1.LBBindingStatus) (events []event) {
	switch was, is := conditionOf(old, v1alpha1.ConditionReady), conditionOf(written, v1alpha1.ConditionReady); {
	case is.Reason == was.Reason:
	case o.fault() != nil:
		// faultEvents has told of it.
	case is.Reason == v1alpha1.ReasonReady:
		events = append(events, event{corev1.EventTypeNormal, is.Reason, "The balancer is programmed and has a ready backend."})
	case is.Reason == v1alpha1.ReasonPending, is.Reason == v1alpha1.ReasonChecksPending, is.Reason == v1alpha1.ReasonDeleting:
		events = append(events, event{corev1.EventTypeNormal, is.Reason, is.Message})
	default:
		events = append(events, event{corev1.EventTypeWarning, is.Reason, is.Message})
	}
	switch was, is := conditionOf(old, v1alpha1.ConditionDegraded), conditionOf(written, v1alpha1.ConditionDegraded); is.Reason {
	case was.Reason:
	case "":
		events = append(events, event{corev1.EventTypeNormal, eventRecovered, "The balancer is no longer degraded."})
	default:
		events = append(events, event{corev1.EventTypeWarning, is.Reason, is.Message})
	}
	return events
}

// faultEvents has an event if the provider has failed with another error than in the outcome before, or at
// the start of a term in the stored status. It does not wait for a write of status, which a short fault may never get.
func faultEvents(before, o *outcome, stored *v1alpha1.LBBindingStatus) []event {
	fault := o.fault()
	switch {
	case fault == nil,
		before == nil && conditionOf(stored, v1alpha1.ConditionProgrammed).Message == bounds.Clip(fault.Error(), bounds.Message),
		before != nil && before.fault() != nil && before.fault().Error() == fault.Error():
		return nil
	}
	return []event{{corev1.EventTypeWarning, validReason(asRefusal(fault).Reason), fault.Error()}}
}

func verdictEvents(changes []verdict.Change) (events []event) {
	for _, change := range changes {
		if change.Fails() {
			events = append(events, event{corev1.EventTypeWarning, eventBackendFailing, fmt.Sprintf("%s fails the health check: %s", change.Backend, change.Error)})
		} else {
			events = append(events, event{corev1.EventTypeNormal, eventBackendPassing, change.Backend + " passes the health check."})
		}
	}
	return events
}
