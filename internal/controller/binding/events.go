package binding

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// recordTransitions skips a Service's binding, whose events go on the Service.
func (c *Controller) recordTransitions(binding *v1alpha1.LBBinding, status *v1alpha1.LBBindingStatus) {
	if c.config.Host == nil || binding.Spec.Service != nil {
		return
	}
	for _, event := range transitions(&binding.Status, status) {
		c.config.Host.Events.Event(binding, event.kind, event.reason, event.message)
	}
}

type event struct{ kind, reason, message string }

// transitions follows Ready, whose reason tells of Accepted and Programmed too, and Degraded.
func transitions(before, after *v1alpha1.LBBindingStatus) []event {
	find := func(status *v1alpha1.LBBindingStatus, kind string) metav1.Condition {
		if condition := meta.FindStatusCondition(status.Conditions, kind); condition != nil {
			return *condition
		}
		return metav1.Condition{}
	}
	var events []event
	switch was, is := find(before, v1alpha1.ConditionReady), find(after, v1alpha1.ConditionReady); is.Reason {
	case was.Reason:
	case v1alpha1.ReasonReady:
		events = append(events, event{corev1.EventTypeNormal, is.Reason, "The balancer is programmed and has a ready backend."})
	case v1alpha1.ReasonPending, v1alpha1.ReasonDeleting:
		events = append(events, event{corev1.EventTypeNormal, is.Reason, is.Message})
	default:
		events = append(events, event{corev1.EventTypeWarning, is.Reason, is.Message})
	}
	switch was, is := find(before, v1alpha1.ConditionDegraded), find(after, v1alpha1.ConditionDegraded); is.Reason {
	case was.Reason:
	case "":
		events = append(events, event{corev1.EventTypeNormal, "Recovered", "The balancer is no longer degraded."})
	default:
		events = append(events, event{corev1.EventTypeWarning, is.Reason, is.Message})
	}
	return events
}
