package service

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// These Event reasons are the same as in Kubernetes' service controller, because users' alerts
// match on them.
const (
	eventEnsuring     = "EnsuringLoadBalancer"
	eventEnsured      = "EnsuredLoadBalancer"
	eventSyncFailed   = "SyncLoadBalancerFailed"
	eventUpdated      = "UpdatedLoadBalancer"
	eventUpdateFailed = "UpdateLoadBalancerFailed"
	eventUnavailable  = "UnAvailableLoadBalancer"
	eventDeleting     = "DeletingLoadBalancer"
	eventDeleted      = "DeletedLoadBalancer"
	eventDeleteFailed = "DeleteLoadBalancerFailed"
)

// These have no counterpart in Kubernetes' service controller.
const (
	eventNoNodePort        = "NoNodePort"
	eventClassChanged      = "LoadBalancerClassChanged"
	eventProviderChanged   = "LoadBalancerProviderChanged"
	eventUnknownAnnotation = "UnknownAnnotation"
	eventIgnoredAnnotation = "IgnoredAnnotation"
)

// bindingSummary is the part of a binding's state that Events report.
type bindingSummary struct {
	uid        types.UID
	generation int64
	programmed bool
	// applied means that the provider has accepted this spec, even if a later call has failed.
	applied              bool
	implementedElsewhere bool
	deleting             bool
	failure              string
	backends             int32
	// nodePortWarning is set if the balancer probably cannot reach the Service, because node
	// ports are missing.
	nodePortWarning string
	// checkWarning is set while every Node fails the default check.
	checkWarning string
}

func summarize(binding *v1alpha1.LBBinding) bindingSummary {
	summary := bindingSummary{uid: binding.UID, generation: binding.Generation, deleting: binding.DeletionTimestamp != nil}
	if binding.Status.Backends != nil {
		summary.backends = binding.Status.Backends.Ready
	}
	if applied := binding.Status.AppliedSpec; applied != nil && applied.Service != nil && binding.Spec.Service != nil {
		summary.applied = applied.Service.SpecHash == binding.Spec.Service.SpecHash
	}
	if summary.applied {
		summary.nodePortWarning = nodePortWarning(binding)
		if degraded := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded); degraded != nil &&
			degraded.Reason == v1alpha1.ReasonAllNodesFailing && degraded.ObservedGeneration == binding.Generation {
			summary.checkWarning = degraded.Message
		}
	}
	for _, kind := range []string{v1alpha1.ConditionAccepted, v1alpha1.ConditionProgrammed} {
		condition := meta.FindStatusCondition(binding.Status.Conditions, kind)
		switch {
		case condition == nil || condition.ObservedGeneration != binding.Generation:
		case condition.Status == metav1.ConditionTrue:
			summary.programmed = kind == v1alpha1.ConditionProgrammed
		case condition.Reason == cloud.ReasonImplementedElsewhere:
			summary.implementedElsewhere = true
			return summary
		case condition.Reason != v1alpha1.ReasonPending && condition.Reason != v1alpha1.ReasonDeleting:
			summary.failure = condition.Message
			return summary
		}
	}
	return summary
}

// nodePortWarning returns a warning if the balancer is a proxy and a port has no node port. A
// proxy connects to the Nodes' own addresses, where kube-proxy listens only on node ports.
func nodePortWarning(binding *v1alpha1.LBBinding) string {
	var ports []int32
	for _, port := range binding.Spec.Ports {
		if port.TargetPort == nil {
			ports = append(ports, port.Port)
		}
	}
	isProxy := slices.ContainsFunc(binding.Status.Ingress, func(in v1alpha1.Ingress) bool { return in.IPMode == v1alpha1.IPModeProxy })
	if len(ports) == 0 || !isProxy {
		return ""
	}
	return fmt.Sprintf("The ports %v have no node port. The load balancer is a proxy, and carries nothing on them "+
		"unless something listens on the same ports on the Nodes. Set spec.allocateLoadBalancerNodePorts to true, or give each a nodePort", ports)
}

type event struct{ kind, reason, message string }

// recordEvents records an Event on the Service for each change since the last call.
func (c *Controller) recordEvents(service *corev1.Service, state *serviceState, now bindingSummary) {
	for _, event := range eventsBetween(state.reported, now) {
		c.events.Event(service, event.kind, event.reason, event.message)
	}
	state.reported = now
}

// recordWarnings records those that did not hold at the last call.
func (c *Controller) recordWarnings(service *corev1.Service, state *serviceState, warnings []event) {
	for _, warning := range warnings {
		if !slices.Contains(state.warnings, warning) {
			c.events.Event(service, warning.kind, warning.reason, warning.message)
		}
	}
	state.warnings = warnings
}

func eventsBetween(before, after bindingSummary) []event {
	var events []event
	add := func(kind, reason, message string) { events = append(events, event{kind, reason, message}) }
	if before.uid != after.uid || before.generation != after.generation {
		before = bindingSummary{deleting: before.deleting && before.uid == after.uid}
	}
	if after.deleting && !before.deleting {
		add(corev1.EventTypeNormal, eventDeleting, "Removing the load balancer")
	}
	if after.failure != "" && after.failure != before.failure {
		switch {
		case after.deleting:
			add(corev1.EventTypeWarning, eventDeleteFailed, after.failure)
		case after.applied:
			add(corev1.EventTypeWarning, eventUpdateFailed, after.failure)
		default:
			add(corev1.EventTypeWarning, eventSyncFailed, after.failure)
		}
	}
	if !after.deleting && after.nodePortWarning != "" && after.nodePortWarning != before.nodePortWarning {
		add(corev1.EventTypeWarning, eventNoNodePort, after.nodePortWarning)
	}
	if !after.deleting && after.checkWarning != "" && before.checkWarning == "" {
		add(corev1.EventTypeWarning, v1alpha1.ReasonAllNodesFailing, after.checkWarning)
	}
	if after.deleting || !after.programmed || before.programmed && before.backends == after.backends {
		return events
	}
	if after.backends == 0 {
		add(corev1.EventTypeWarning, eventUnavailable, "The load balancer has no Node to send to")
	}
	switch {
	case !before.applied:
		add(corev1.EventTypeNormal, eventEnsured, "The load balancer matches the Service")
	case after.backends > 0:
		add(corev1.EventTypeNormal, eventUpdated, fmt.Sprintf("The load balancer now sends to %d Nodes", after.backends))
	}
	return events
}
