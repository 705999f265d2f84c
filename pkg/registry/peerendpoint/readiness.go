package peerendpoint

import (
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// deriveStatus computes a peer's Ready and Drained conditions from its spec and from the lease,
// probe and instance in its status. It runs on every write, so the conditions always agree with
// those fields, and their different writers need not coordinate. stored is the conditions from
// before the write.
func deriveStatus(peer *peering.PeerEndpoint, stored []metav1.Condition, now metav1.Time) {
	status := &peer.Status
	status.ObservedGeneration = peer.Generation
	if peer.Spec.Lease == nil {
		status.Lease = nil
	}
	if !isProbed(peer) {
		status.Probe = nil
	}

	own := []metav1.Condition{readyCondition(peer, now.Time)}
	if peer.Spec.Drain || isHeld(status.Lease) && status.Lease.State == peering.LeaseStateDraining {
		own = append(own, drainedCondition(status.Conditions, stored))
	}
	for i := range own {
		own[i].ObservedGeneration = peer.Generation
		own[i].LastTransitionTime = now
		if was := meta.FindStatusCondition(stored, own[i].Type); was != nil && was.Status == own[i].Status {
			own[i].LastTransitionTime = was.LastTransitionTime
		}
	}
	others := slices.DeleteFunc(slices.Clone(status.Conditions), func(c metav1.Condition) bool {
		return c.Type == v1alpha1.ConditionReady || c.Type == v1alpha1.ConditionDrained
	})
	status.Conditions = slices.Concat(own, others)
}

// isProbed is also true of discovered peers. They have no spec.probe, but discovery probes them
// with its own credentials.
func isProbed(peer *peering.PeerEndpoint) bool {
	role := peer.Labels[v1alpha1.LabelRole]
	return peer.Spec.Probe != nil || role == v1alpha1.RoleKubeAPIServer || role == v1alpha1.RoleEtcd
}

func isHeld(record *peering.LeaseRecord) bool {
	return record != nil && record.EndTime == nil && record.State != peering.LeaseStateReleased
}

func readyCondition(peer *peering.PeerEndpoint, now time.Time) metav1.Condition {
	reason, message := readiness(peer)
	if delay := returnDelay(peer, now); delay > 0 {
		reason, message = explainDelay(reason, message, delay)
	}
	condition := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: message}
	if reason == v1alpha1.ReasonReady {
		condition.Status = metav1.ConditionTrue
	}
	return condition
}

// readiness returns the Ready condition's reason and message. The first case that applies wins.
func readiness(peer *peering.PeerEndpoint) (reason, message string) {
	lease, probe, instance := peer.Status.Lease, peer.Status.Probe, peer.Status.Instance
	reported := func(state peering.LeaseState) bool { return lease != nil && lease.State == state }
	switch {
	case reported(peering.LeaseStateReleased):
		return v1alpha1.ReasonReleased, "The holder released the lease."
	case peer.Spec.Drain:
		return v1alpha1.ReasonDraining, "spec.drain is set."
	case reported(peering.LeaseStateDraining):
		// This wins over an expiry. The peer left on purpose, so no binding may keep it as a lost
		// peer.
		return v1alpha1.ReasonDraining, "The holder reported that it is stopping."
	case instance != nil && instance.Gone:
		return v1alpha1.ReasonInstanceGone, "The cloud says that the machine is stopped or terminated."
	case lease != nil && lease.EndTime != nil:
		return v1alpha1.ReasonLeaseExpired, "Heartbeats have stopped."
	case peer.Spec.Lease != nil && lease == nil:
		return v1alpha1.ReasonPending, "Waiting for the first heartbeat."
	case isProbed(peer) && probe == nil:
		return v1alpha1.ReasonPending, "Waiting for the first probe result."
	case reported(peering.LeaseStateNotReady):
		return v1alpha1.ReasonNotReady, withDetail("The holder reported that it is not ready", lease.Message)
	case probe != nil && probe.Result == peering.ProbeUnreachable:
		return v1alpha1.ReasonUnreachable, withDetail("The probe got no answer", probe.Message)
	case probe != nil && probe.Result != peering.ProbeSuccess:
		return v1alpha1.ReasonNotReady, withDetail("The probe failed", probe.Message)
	default:
		return v1alpha1.ReasonReady, ""
	}
}

// explainDelay says why a flapping peer is slow to return. A lost peer keeps its reason, which
// onLivenessLoss acts on.
func explainDelay(reason, message string, delay time.Duration) (string, string) {
	explained := fmt.Sprintf("The peer is flapping, so it must be ready for %.0f s without a break to get traffic. %s", delay.Seconds(), message)
	switch reason {
	case v1alpha1.ReasonNotReady:
		return v1alpha1.ReasonFlapping, explained
	case v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonUnreachable:
		return reason, explained
	}
	return reason, message
}

func withDetail(summary, detail string) string {
	if detail == "" {
		return summary + "."
	}
	return summary + ": " + detail
}

// drainedCondition returns the Drained condition of a draining peer. The write that starts a drain
// always gets False, whatever it says. Later status writes may change it, which is how the binding
// controller reports progress.
func drainedCondition(written, stored []metav1.Condition) metav1.Condition {
	was := meta.FindStatusCondition(stored, v1alpha1.ConditionDrained)
	if was == nil {
		return metav1.Condition{
			Type:    v1alpha1.ConditionDrained,
			Status:  metav1.ConditionFalse,
			Reason:  v1alpha1.ReasonDraining,
			Message: "Waiting for balancers to apply the drain, and for connections to end.",
		}
	}
	if report := meta.FindStatusCondition(written, v1alpha1.ConditionDrained); report != nil {
		return *report
	}
	return *was
}

// setProbeTransition fills in a probe result's previousResult and lastTransitionTime, so that its
// writers need not.
func setProbeTransition(verdict, old *peering.ProbeStatus, now metav1.MicroTime) {
	switch {
	case verdict == nil:
	case old == nil:
		verdict.PreviousResult, verdict.LastTransitionTime = "", &now
	case old.Result == verdict.Result:
		verdict.PreviousResult, verdict.LastTransitionTime = old.PreviousResult, old.LastTransitionTime
	default:
		verdict.PreviousResult, verdict.LastTransitionTime = old.Result, &now
	}
}
