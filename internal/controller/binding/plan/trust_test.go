package plan

import (
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const keep, remove, trust = v1alpha1.LivenessLossKeepBackends, v1alpha1.LivenessLossRemoveBackends, v1alpha1.LivenessLossTrustHealthCheck

func TestTrustKeepsEachPeerThatWasReadyUntilLost(t *testing.T) {
	peers := map[string]*v1alpha1.PeerEndpoint{}
	for name, reason := range map[string]string{
		"a": v1alpha1.ReasonLeaseExpired, "b": v1alpha1.ReasonReady, "c": "NotReadyThenExpired", "d": v1alpha1.ReasonReleased,
		"e": v1alpha1.ReasonDraining, "f": v1alpha1.ReasonInstanceGone, "g": v1alpha1.ReasonNotReady, "h": v1alpha1.ReasonPending,
	} {
		peers[name] = peerIn(name, reason, 100)
	}
	s := snapshotOf(peers)
	if p := Make(s, trust, History{}, at(9999)); ready(p) != "ab" || p.Trusted != 1 || p.Kept != 0 || !p.EndsAdoption() {
		t.Errorf("the ready backends are %q in %+v", ready(p), p)
	}
	if other := Make(s, remove, History{}, at(9999)); ready(other) != "b" {
		t.Errorf("another binding with the same members has the ready backends %q", ready(other))
	}
}

func TestWhenOnlyTrustedPeersAreLeft(t *testing.T) {
	s := snapshotOf(map[string]*v1alpha1.PeerEndpoint{"a": peerIn("a", v1alpha1.ReasonLeaseExpired, 100)})
	p := Make(s, trust, History{}, at(200))
	if p.EndsAdoption() || (&Applied{Plan: &p, Adopted: true}).Counts().Ready > 0 {
		t.Error("a lost peer replaces the backends of an adopted balancer")
	}
	if next := Make(s, keep, p.History, at(201)); ready(next) != "a" {
		t.Error("a change to KeepBackends empties the balancer")
	}
}

func TestTrustBeginsAndEndsWithTheSpecThatHasTheCheck(t *testing.T) {
	for _, test := range []struct{ applied, refused, want v1alpha1.LivenessLossPolicy }{
		{keep, remove, remove}, {remove, keep, keep}, {remove, trust, remove}, {keep, trust, keep}, {trust, remove, trust}, {trust, trust, trust},
	} {
		applied := &v1alpha1.LBBindingSpec{OnLivenessLoss: test.applied, HealthCheck: &v1alpha1.Probe{}}
		if got := PolicyFor(applied, &v1alpha1.LBBindingSpec{OnLivenessLoss: test.refused}); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
	if unchecked := (&v1alpha1.LBBindingSpec{OnLivenessLoss: trust}); PolicyFor(unchecked, unchecked) == trust {
		t.Error("a spec with no check is trusted")
	}
}
