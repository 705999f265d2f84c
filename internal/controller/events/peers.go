package events

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

// The reasons of a peer's Events, besides those of its conditions.
const (
	reasonLeaseTakenOver = "LeaseTakenOver"
	reasonDrainStarted   = "DrainStarted"
	reasonDrainCancelled = "DrainCancelled"
	reasonUndrained      = "Undrained"
)

// WatchPeers records the transitions of peers. Call it before the informer starts. The
// peers of its first list arrive as additions, so a new leader repeats no earlier transition.
func (r *Recorder) WatchPeers(peers peeringinformers.PeerEndpointInformer) error {
	_, err := peeringinformers.ToTypedPeerEndpointInformer(peers).TypedInformer().AddTypedEventHandler(peeringinformers.PeerEndpointHandlerFuncs{
		UpdateFunc: func(before, after *v1alpha1.PeerEndpoint) {
			for _, t := range peerTransitions(before, after) {
				r.Event(after, t.eventType, t.reason, t.message)
			}
		},
	})
	return err
}

type transition struct{ eventType, reason, message string }

// peerTransitions returns what happened between two versions of a peer. An expiry or a step of
// a drain that changes the Ready condition is one transition, and not two.
func peerTransitions(before, after *v1alpha1.PeerEndpoint) (found []transition) {
	if before.UID != after.UID {
		return nil // The informer missed a deletion, and this is another peer of the same name.
	}
	add := func(eventType, reason, message string) { found = append(found, transition{eventType, reason, message}) }
	was, is := before.Status.Lease, after.Status.Lease
	if isHeld(was) && is != nil && is.Holder != was.Holder {
		add(corev1.EventTypeWarning, reasonLeaseTakenOver, fmt.Sprintf("%q took the lease over from %q.", is.Holder, was.Holder))
	}
	ready := condition(after, v1alpha1.ConditionReady)
	readyChanged := ready.Reason != condition(before, v1alpha1.ConditionReady).Reason
	if hasExpired(is) && (was == nil || !is.EndTime.Equal(was.EndTime)) {
		add(corev1.EventTypeWarning, v1alpha1.ReasonLeaseExpired, fmt.Sprintf("Heartbeats from %q have stopped.", is.Holder))
		readyChanged = readyChanged && ready.Reason != v1alpha1.ReasonLeaseExpired
	}

	wasDrained, drained := condition(before, v1alpha1.ConditionDrained).Status, condition(after, v1alpha1.ConditionDrained).Status
	// A holder's own drain ends with its lease, which is not calling it off.
	calledOff := wasDrained != "" && drained == "" && (before.Spec.Drain || is == nil || isHeld(is))
	switch {
	case wasDrained == "" && drained != "" && after.Spec.Drain:
		add(corev1.EventTypeNormal, reasonDrainStarted, "The drain began, because spec.drain is set.")
	case wasDrained == "" && drained != "":
		add(corev1.EventTypeNormal, reasonDrainStarted, "The drain began, because the holder reported that it is stopping.")
	case calledOff && wasDrained == metav1.ConditionTrue:
		add(corev1.EventTypeNormal, reasonUndrained, "The peer is no longer drained. "+describe(ready))
	case calledOff:
		add(corev1.EventTypeNormal, reasonDrainCancelled, "The drain was called off before it finished. "+describe(ready))
	case readyChanged:
		add(readyEventType(ready.Reason), ready.Reason, describe(ready))
	}
	if drained == metav1.ConditionTrue && wasDrained != metav1.ConditionTrue {
		add(corev1.EventTypeNormal, v1alpha1.ReasonDrained, "The drain finished: its connections have ended or timed out.")
	}
	return found
}

func isHeld(record *v1alpha1.LeaseRecord) bool { return record != nil && record.EndTime == nil }

func hasExpired(record *v1alpha1.LeaseRecord) bool {
	return record != nil && record.EndTime != nil && record.State != v1alpha1.LeaseStateReleased
}

// condition returns an empty condition if the peer has none of this type.
func condition(peer *v1alpha1.PeerEndpoint, conditionType string) metav1.Condition {
	return ptr.Deref(meta.FindStatusCondition(peer.Status.Conditions, conditionType), metav1.Condition{})
}

func describe(ready metav1.Condition) string {
	if ready.Status == metav1.ConditionTrue {
		return "The peer is Ready."
	}
	return "The peer is not Ready. " + ready.Message
}

func readyEventType(reason string) string {
	switch reason {
	case v1alpha1.ReasonReady, v1alpha1.ReasonPending, v1alpha1.ReasonDraining, v1alpha1.ReasonReleased:
		return corev1.EventTypeNormal
	}
	return corev1.EventTypeWarning
}
