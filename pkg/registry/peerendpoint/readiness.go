package peerendpoint

import (
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// deriveStatus makes a peer's conditions follow from its spec and evidence. It
// runs on every write, so no stored peer contradicts itself, and writers need not
// know of each other. stored holds the conditions from before the write.
func deriveStatus(peer *peering.PeerEndpoint, stored []metav1.Condition, now metav1.Time) {
	status := &peer.Status
	status.ObservedGeneration = peer.Generation
	if peer.Spec.Lease == nil {
		status.Lease = nil
	}
	if !probed(peer) {
		status.Probe = nil
	}

	own := []metav1.Condition{readyCondition(peer)}
	if peer.Spec.Drain || held(status.Lease) && status.Lease.State == peering.LeaseStateDraining {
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

// probed includes discovered peers, which discovery checks with credentials of its own.
func probed(peer *peering.PeerEndpoint) bool {
	role := peer.Labels[v1alpha1.LabelRole]
	return peer.Spec.Probe != nil || role == v1alpha1.RoleKubeAPIServer || role == v1alpha1.RoleEtcd
}

func held(record *peering.LeaseRecord) bool {
	return record != nil && record.EndTime == nil && record.State != peering.LeaseStateReleased
}

func readyCondition(peer *peering.PeerEndpoint) metav1.Condition {
	reason, message := readiness(peer)
	condition := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: message}
	if reason == v1alpha1.ReasonReady {
		condition.Status = metav1.ConditionTrue
	}
	return condition
}

// readiness returns the first reason that applies.
func readiness(peer *peering.PeerEndpoint) (reason, message string) {
	lease, probe, instance := peer.Status.Lease, peer.Status.Probe, peer.Status.Instance
	reported := func(state peering.LeaseState) bool { return lease != nil && lease.State == state }
	switch {
	case reported(peering.LeaseStateReleased):
		return v1alpha1.ReasonReleased, "The holder released the lease."
	case peer.Spec.Drain:
		return v1alpha1.ReasonDraining, "spec.drain is set."
	case reported(peering.LeaseStateDraining):
		// Even after an expiry: this peer left on purpose, and must not be kept as lost.
		return v1alpha1.ReasonDraining, "The holder reported that it is stopping."
	case instance != nil && instance.Gone:
		return v1alpha1.ReasonInstanceGone, "The cloud says that the machine is stopped or terminated."
	case lease != nil && lease.EndTime != nil:
		return v1alpha1.ReasonLeaseExpired, "Heartbeats have stopped."
	case peer.Spec.Lease != nil && lease == nil:
		return v1alpha1.ReasonPending, "Waiting for the first heartbeat."
	case probed(peer) && probe == nil:
		return v1alpha1.ReasonPending, "Waiting for the first probe result."
	case reported(peering.LeaseStateNotReady):
		return v1alpha1.ReasonNotReady, "The holder reported that it is not ready."
	case probe != nil && probe.Result == peering.ProbeUnreachable:
		return v1alpha1.ReasonUnreachable, withDetail("The probe got no answer", probe.Message)
	case probe != nil && probe.Result != peering.ProbeSuccess:
		return v1alpha1.ReasonNotReady, withDetail("The probe failed", probe.Message)
	default:
		return v1alpha1.ReasonReady, ""
	}
}

func withDetail(summary, detail string) string {
	if detail == "" {
		return summary + "."
	}
	return summary + ": " + detail
}

// drainedCondition lets a status write report on a drain that is under way. A
// drain always starts as False, whatever the write that starts it says.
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

// dateVerdict fills in a verdict's history, so that its writers need not.
func dateVerdict(verdict, old *peering.ProbeStatus, now metav1.MicroTime) {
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
