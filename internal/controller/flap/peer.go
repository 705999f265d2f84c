package flap

import (
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// peer is a PeerEndpoint with what has lately happened to it.
type peer struct {
	object *v1alpha1.PeerEndpoint
	history
	// readySince is when the peer last became Ready.
	readySince time.Time
}

func (p *peer) isReady() bool { return reasonOf(p.object) == v1alpha1.ReasonReady }

// isSteady tells whether a binding can rely on the peer while it holds others out.
func (p *peer) isSteady() bool {
	return p.isReady() && !p.flaps() && ptr.Deref(p.object.Spec.Weight, 1) > 0 && p.object.DeletionTimestamp == nil
}

// reasonOf returns the reason of the Ready condition.
func reasonOf(object *v1alpha1.PeerEndpoint) string {
	if ready := meta.FindStatusCondition(object.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		return ready.Reason
	}
	return ""
}

// isExempt is true of replicas and discovered control-plane members. Requests are routed by their
// readiness, with no binding that could tell when one of them is the last.
func isExempt(object *v1alpha1.PeerEndpoint) bool {
	_, hasRole := object.Labels[v1alpha1.LabelRole]
	return hasRole
}

func isLost(object *v1alpha1.PeerEndpoint) bool {
	reason := reasonOf(object)
	return reason == v1alpha1.ReasonLeaseExpired || reason == v1alpha1.ReasonUnreachable
}

// saysNotReady tells whether the peer has said no, by a heartbeat or to its probe.
func saysNotReady(object *v1alpha1.PeerEndpoint) bool {
	reason := reasonOf(object)
	return reason == v1alpha1.ReasonNotReady || reason == v1alpha1.ReasonFlapping
}

// isPlanned tells whether a change is part of a drain, a release or a hand-over. A new holder of an
// expired lease is not: its predecessor has crashed.
func isPlanned(before, after *v1alpha1.PeerEndpoint) bool {
	reason, was, is := reasonOf(after), before.Status.Lease, after.Status.Lease
	return reason == v1alpha1.ReasonDraining || reason == v1alpha1.ReasonReleased ||
		was != nil && is != nil && was.EndTime == nil && was.Holder != is.Holder
}
