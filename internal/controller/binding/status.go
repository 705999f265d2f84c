package binding

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// outcome is everything that a binding's status is derived from. It is immutable. To show
// something more in status, add it here, and pass a new outcome to Controller.publish when it changes.
type outcome struct {
	generation int64
	deleting   bool
	refusal    *provider.RefusedError
	failure    error
	// awaitsLabels means that the allow list cannot judge the spec, because its namespace's labels are unknown.
	awaitsLabels bool
	// awaitsAddresses means that the spec lacks addresses from the pool.
	awaitsAddresses bool
	// disallowed says why the allow list no longer admits the applied spec, if it does not.
	disallowed string

	// applied is nil until a call to Ensure has succeeded in this term.
	applied *plan.Applied
	// current means that the applied plan has the spec of this generation.
	current bool
	id      string

	// verdicts is nil if the balancer has no health check, or does not report on it.
	verdicts *verdict.Summary
	// silence takes the place of verdicts while a provider that can report them does not.
	silence *verdict.Silence
	// reach says who holds the applied plan's floating addresses. Controller.show sets it.
	reach pool.Reach
	// serial orders the outcomes of one binding. Controller.publish sets it.
	serial uint64
}

func (o *outcome) with(verdicts *verdict.Summary, silence *verdict.Silence) *outcome {
	judged := *o
	judged.verdicts, judged.silence = verdicts, silence
	return &judged
}

// lastVerdicts returns those from before a silence, if the provider is failing too. Counting
// every Ready peer instead would make a balancer gain ready backends by dying.
func (o *outcome) lastVerdicts() *verdict.Summary {
	if o.silence == nil || o.fault() == nil {
		return nil
	}
	return o.silence.Last
}

// fault returns the provider's error, unless that only says that it is still at work.
func (o *outcome) fault() error {
	if isPending(o.failure) {
		return nil
	}
	return o.failure
}

// status returns the status to write over old.
func (o *outcome) status(old *v1alpha1.LBBindingStatus, now metav1.Time) v1alpha1.LBBindingStatus {
	status := *old
	status.ObservedGeneration = o.generation
	status.Conditions = slices.Clone(old.Conditions)
	set := func(kind string, value metav1.ConditionStatus, reason, message string) {
		meta.SetStatusCondition(&status.Conditions, metav1.Condition{
			Type: kind, Status: value, Reason: validReason(reason), Message: bounds.Clip(message, bounds.Message),
			ObservedGeneration: o.generation, LastTransitionTime: now,
		})
	}

	if applied := o.applied; applied != nil {
		status.AppliedSpec = applied.Source
		status.LoadBalancerID = bounds.Clip(cmp.Or(applied.Status.Name, o.id), bounds.LoadBalancerID)
		status.Ingress = applied.Status.Ingress[:min(len(applied.Status.Ingress), bounds.Ingress)]
		status.Skipped = firstSkipped(applied.Skipped())
		// No verdicts are asked for during deletion, and failing backends must not count as ready for that.
		if o.verdicts == nil && !o.deleting {
			status.Backends = applied.Counts()
		}

		reason, message := o.degraded()
		// A new reason needs a new transition time, which the next leader reads as its start.
		if was := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionDegraded); was != nil && was.Reason != reason {
			meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionDegraded)
		}
		if reason != "" {
			set(v1alpha1.ConditionDegraded, metav1.ConditionTrue, reason, message)
		}
	}

	if verdicts := cmp.Or(o.verdicts, o.lastVerdicts()); verdicts != nil {
		status.Backends = new(verdicts.Counts)
	}

	if isNoHosts(o.failure) && status.Backends != nil {
		// The addresses and verdicts were those of hosts that have left.
		status.Ingress, status.Backends = nil, &v1alpha1.BackendCounts{Total: status.Backends.Total, Draining: status.Backends.Draining}
	}

	if o.refusal != nil {
		set(v1alpha1.ConditionAccepted, metav1.ConditionFalse, o.refusal.Reason, o.refusal.Message)
		set(v1alpha1.ConditionStalled, metav1.ConditionTrue, o.refusal.Reason, o.refusal.Message)
	} else if !o.awaitsLabels {
		meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionStalled)
		// The spec is not checked again during deletion, so an earlier refusal stands.
		if !o.deleting || !meta.IsStatusConditionFalse(status.Conditions, v1alpha1.ConditionAccepted) {
			set(v1alpha1.ConditionAccepted, metav1.ConditionTrue, v1alpha1.ReasonAccepted, "")
		}
	}

	if reason, message := o.notProgrammed(); reason != "" {
		set(v1alpha1.ConditionProgrammed, metav1.ConditionFalse, reason, message)
		set(v1alpha1.ConditionReady, metav1.ConditionFalse, reason, message)
		return status
	}
	set(v1alpha1.ConditionProgrammed, metav1.ConditionTrue, v1alpha1.ReasonProgrammed, "")
	switch {
	case o.reach.None || o.reach.Pending && status.Backends.Ready > 0:
		set(v1alpha1.ConditionReady, metav1.ConditionFalse, o.reach.Reason, o.reach.Message)
	case status.Backends.Ready > 0:
		set(v1alpha1.ConditionReady, metav1.ConditionTrue, v1alpha1.ReasonReady, "")
	default:
		reason, message := o.whyNoneReady(&status)
		set(v1alpha1.ConditionReady, metav1.ConditionFalse, reason, message)
	}
	return status
}

// awaitsHolder tells whether writing a status would make a Ready binding Pending, only for the moment
// that a host needs to take its new address. The write follows once one has, or is known not to.
func (o *outcome) awaitsHolder(old, status *v1alpha1.LBBindingStatus) bool {
	return o.reach.Pending && meta.IsStatusConditionTrue(old.Conditions, v1alpha1.ConditionReady) &&
		conditionOf(status, v1alpha1.ConditionReady).Message == o.reach.Message
}

// lacksAddress tells whether the balancer runs the binding's spec, but without an address that the pool should add.
func (o *outcome) lacksAddress() bool {
	return o.awaitsAddresses && o.refusal != nil && o.applied != nil && o.current
}

// notProgrammed returns no reason if the provider has applied this generation.
func (o *outcome) notProgrammed() (reason, message string) {
	switch pending := isPending(o.failure); {
	case o.fault() != nil:
		// Even the applied spec can be refused, as when its port has been taken.
		return asRefusal(o.failure).Reason, o.failure.Error()
	case (o.disallowed != "" || o.lacksAddress()) && o.applied != nil && o.current && !o.deleting:
		// The provider runs this very spec, although it would not accept it today.
		return "", ""
	case o.refusal != nil:
		return o.refusal.Reason, o.refusal.Message
	case o.deleting && pending:
		return v1alpha1.ReasonDeleting, o.failure.Error()
	case o.deleting:
		return v1alpha1.ReasonDeleting, "Waiting for the provider to remove the balancer."
	case o.applied != nil && o.current:
		// A pending change of backends does not make the binding unprogrammed.
		return "", ""
	case pending:
		return v1alpha1.ReasonPending, o.failure.Error()
	case o.awaitsAddresses:
		return v1alpha1.ReasonPending, "Waiting for an address from the provider's pool."
	case o.awaitsLabels:
		return v1alpha1.ReasonPending, "Waiting for the host cluster to give the namespace's labels, which the provider's allow list looks at."
	default:
		return v1alpha1.ReasonPending, "Waiting for the provider."
	}
}

// degraded returns the reason and message of the Degraded condition, or none.
func (o *outcome) degraded() (reason, message string) {
	switch applied := o.applied; {
	case applied.Adopted:
		return v1alpha1.ReasonAdopted, "The balancer existed already, and keeps the backends that it had until a peer is Ready."
	case applied.Kept > 0:
		return v1alpha1.ReasonLivenessLost, fmt.Sprintf(
			"All monitored peers were lost, which is more often a fault of the monitoring, so %d of them still get traffic.", applied.Kept)
	case applied.Trusted > 0 && o.verdicts == nil:
		return v1alpha1.ReasonChecksUnknown, fmt.Sprintf(
			"The balancer does not report its health check, so it is unknown whether the lost peers that it keeps (%d) get traffic.", applied.Trusted)
	case applied.Status.Degraded != "" && !isNoHosts(o.failure):
		return v1alpha1.ReasonProviderDegraded, applied.Status.Degraded
	case o.reach.Reason != "" && !o.reach.None && !o.reach.Pending:
		return o.reach.Reason, o.reach.Message
	case o.silence != nil && o.silence.Err != nil && o.fault() == nil:
		return v1alpha1.ReasonProviderDegraded, "The provider does not report the health check's verdicts: " + o.silence.Err.Error()
	case o.verdicts != nil && o.verdicts.AllFailing != "":
		return v1alpha1.ReasonAllNodesFailing, o.verdicts.AllFailing
	case o.verdicts != nil && o.verdicts.Disagreement != "":
		return v1alpha1.ReasonHostsDisagree, o.verdicts.Disagreement
	case o.lacksAddress() && o.disallowed == "":
		return o.refusal.Reason, "The balancer goes on serving at its earlier addresses: " + o.refusal.Message
	case o.disallowed != "":
		// It comes last because it can last for months, and must hide no fault.
		return v1alpha1.ReasonNoLongerAllowed, o.disallowed
	}
	return "", ""
}

// degradedSince returns when a binding became Degraded for the reason, or zero. A new
// leader learns from this condition that its predecessor had adopted or was keeping backends.
func degradedSince(binding *v1alpha1.LBBinding, reason string) time.Time {
	if condition := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded); condition != nil && condition.Reason == reason {
		return condition.LastTransitionTime.Time
	}
	return time.Time{}
}

func firstSkipped(all []v1alpha1.SkippedBackend) []v1alpha1.SkippedBackend {
	sorted := slices.SortedStableFunc(slices.Values(all), func(a, b v1alpha1.SkippedBackend) int { return strings.Compare(a.Name, b.Name) })
	sorted = slices.CompactFunc(sorted, func(a, b v1alpha1.SkippedBackend) bool { return a.Name == b.Name })
	sorted = sorted[:min(len(sorted), bounds.Skipped)]
	for i := range sorted {
		sorted[i].Reason, sorted[i].Message = validReason(sorted[i].Reason), bounds.Clip(sorted[i].Message, bounds.Message)
	}
	return sorted
}

// whyNoneReady returns the reason and message of Ready for a programmed balancer. status still has the old condition.
func (o *outcome) whyNoneReady(status *v1alpha1.LBBindingStatus) (reason, message string) {
	v := cmp.Or(o.verdicts, &verdict.Summary{})
	// A backend that joins during an outage does not hide the error.
	wasFailing := conditionOf(status, v1alpha1.ConditionReady).Reason == v1alpha1.ReasonChecksFailing
	switch {
	case v.FirstFailing != "" && (v.FirstPending == "" || wasFailing):
		return v1alpha1.ReasonChecksFailing, fmt.Sprintf("No backend passes the health check. %s: %s", v.FirstFailing, v.Backends[v.FirstFailing].Error)
	case v.FirstPending != "":
		return v1alpha1.ReasonChecksPending, "No backend has passed the health check yet."
	}
	return v1alpha1.ReasonNoReadyBackends, whyNoBackend(status)
}

func whyNoBackend(status *v1alpha1.LBBindingStatus) string {
	// A duplicate is never the cause: it would have won if it could take traffic.
	i := slices.IndexFunc(status.Skipped, func(b v1alpha1.SkippedBackend) bool { return b.Reason != v1alpha1.ReasonDuplicateAddress })
	switch {
	case i >= 0:
		return fmt.Sprintf("No backend is usable. %s is skipped: %s", status.Skipped[i].Name, status.Skipped[i].Message)
	case status.Backends.Total == 0:
		return "The selector matches nothing."
	default:
		return "No selected peer is Ready with a weight above 0."
	}
}

func validReason(reason string) string {
	if len(reason) > bounds.Reason || len(metavalidation.IsValidConditionReason(reason)) > 0 {
		return v1alpha1.ReasonProviderError
	}
	return reason
}
