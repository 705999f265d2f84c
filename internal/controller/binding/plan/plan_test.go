package plan

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func at(seconds int) time.Time { return time.Unix(1e9+int64(seconds), 0) }

// peerIn returns a peer with a lease of 10 s, which has had the reason since then.
func peerIn(name, reason string, since int) *v1alpha1.PeerEndpoint {
	ready := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, LastTransitionTime: metav1.NewTime(at(since))}
	record := &v1alpha1.LeaseRecord{State: v1alpha1.LeaseStateReady}
	switch reason {
	case v1alpha1.ReasonReady:
		ready.Status = metav1.ConditionTrue
	case v1alpha1.ReasonLeaseExpired:
		record.EndTime = new(metav1.NewMicroTime(at(since)))
	case "NotReadyThenExpired":
		ready.Reason, record.State, record.EndTime = v1alpha1.ReasonLeaseExpired, v1alpha1.LeaseStateNotReady, new(metav1.NewMicroTime(at(since)))
	case v1alpha1.ReasonPending:
		record = nil
	}
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}, Lease: &v1alpha1.LeasePolicy{DurationSeconds: 10}},
		Status:     v1alpha1.PeerEndpointStatus{Lease: record, Conditions: []metav1.Condition{ready}},
	}
}

func snapshotOf(peers map[string]*v1alpha1.PeerEndpoint) *membership.Snapshot {
	var members []*membership.Member
	for _, peer := range peers {
		members = append(members, membership.ForPeer(peer))
	}
	return membership.NewSnapshot(members)
}

func ready(p Plan) (names string) {
	for _, backend := range p.Backends {
		if backend.State == provider.BackendReady {
			names += backend.Name
		}
	}
	return names
}

// Each step is "time peer reason want", from a, b and c all Ready. A reason of - lets only time pass.
func TestPlanKeepsThePeersOfTheLastOutage(t *testing.T) {
	for name, steps := range map[string][]string{
		"one loss while others are heard": {"100 a LeaseExpired bc"},
		"all lost together":               {"100 a LeaseExpired bc", "102 b LeaseExpired c", "104 c LeaseExpired abc", "9999 - - abc"},
		"all lost at the same time":       {"100 a LeaseExpired bc", "100 b LeaseExpired c", "100 c LeaseExpired abc"},
		"losses that arrive out of order": {"102 a LeaseExpired bc", "101 b LeaseExpired c", "100 c LeaseExpired abc"},
		"the first one back does not prolong keeping": {
			"100 a LeaseExpired bc", "100 b LeaseExpired c", "100 c LeaseExpired abc", "200 b NotReady ac", "208 b Ready abc", "210 - - b"},
		"a chain of short gaps": {"100 a LeaseExpired bc", "110 b LeaseExpired c", "120 c LeaseExpired abc"},
		"an earlier death":      {"100 a LeaseExpired bc", "111 b LeaseExpired c", "112 c LeaseExpired bc"},
		"kept for one duration after the first returns": {
			"100 a LeaseExpired bc", "100 b LeaseExpired c", "101 c LeaseExpired abc", "200 b Ready abc", "205 c Ready abc", "209 - - abc", "210 - - bc"},
		"the earlier dead are not kept once the outage is over": {
			"10 a LeaseExpired bc", "100 b LeaseExpired c", "101 c LeaseExpired bc", "200 b Ready bc", "201 c Ready bc"},
		"lost again while the others are kept": {
			"100 a LeaseExpired bc", "100 b LeaseExpired c", "101 c LeaseExpired abc", "200 b Ready abc", "205 b LeaseExpired abc", "999 - - abc"},
		"those who left on purpose":     {"100 a Released bc", "100 b Draining c", "101 c LeaseExpired c"},
		"the last leaves on purpose":    {"100 a LeaseExpired bc", "100 b LeaseExpired c", "101 c Released "},
		"one still says no":             {"100 a NotReady bc", "101 b LeaseExpired c", "102 c LeaseExpired ", "103 a NotReadyThenExpired bc"},
		"one has never started":         {"100 a Pending bc", "101 b LeaseExpired c", "102 c LeaseExpired bc"},
		"an operator drains a kept one": {"100 a LeaseExpired bc", "100 b LeaseExpired c", "101 c LeaseExpired abc", "150 a Draining bc"},
	} {
		t.Run(name, func(t *testing.T) {
			peers := map[string]*v1alpha1.PeerEndpoint{}
			for _, name := range []string{"a", "b", "c"} {
				peers[name] = peerIn(name, v1alpha1.ReasonReady, 1)
			}
			var past History
			for _, step := range steps {
				var now int
				fields := strings.Split(step, " ")
				if _, err := fmt.Sscan(fields[0], &now); err != nil {
					t.Fatal(err)
				}
				if fields[1] != "-" {
					peers[fields[1]] = peerIn(fields[1], fields[2], now)
				}
				p := Make(snapshotOf(peers), v1alpha1.LivenessLossKeepBackends, past, at(now))
				if past = p.History; ready(p) != fields[3] {
					t.Fatalf("after %q the ready backends are %q", step, ready(p))
				}
			}
		})
	}
}

// probedPeer has been not Ready since 50, and has had its verdict since then.
func probedPeer(name, reason string, previous, result v1alpha1.ProbeResult, since int) *v1alpha1.PeerEndpoint {
	peer := peerIn(name, reason, 50)
	peer.Spec.Lease, peer.Status.Lease, peer.Spec.Probe = nil, nil, &v1alpha1.Probe{}
	peer.Status.Probe = &v1alpha1.ProbeStatus{Result: result, PreviousResult: previous, LastTransitionTime: new(metav1.NewMicroTime(at(since)))}
	return peer
}

func TestAnUnreachablePeerIsKeptOnlyIfItWasPassing(t *testing.T) {
	for previous, want := range map[v1alpha1.ProbeResult]string{"": "", v1alpha1.ProbeFailure: "", v1alpha1.ProbeSuccess: "a"} {
		peer := probedPeer("a", v1alpha1.ReasonUnreachable, previous, v1alpha1.ProbeUnreachable, 50)
		if got := ready(Make(membership.NewSnapshot([]*membership.Member{membership.ForPeer(peer)}), v1alpha1.LivenessLossKeepBackends, History{}, at(60))); got != want {
			t.Errorf("after %q the ready backends are %q, want %q", previous, got, want)
		}
	}
}

func TestAProbedPeerThatReturnsSayingNoStartsTheLastWindow(t *testing.T) {
	s := snapshotOf(map[string]*v1alpha1.PeerEndpoint{
		"a": probedPeer("a", v1alpha1.ReasonUnreachable, v1alpha1.ProbeSuccess, v1alpha1.ProbeUnreachable, 50),
		"b": probedPeer("b", v1alpha1.ReasonNotReady, v1alpha1.ProbeUnreachable, v1alpha1.ProbeFailure, 500),
	})
	if p := Make(s, v1alpha1.LivenessLossKeepBackends, History{keepFrom: at(50)}, at(501)); ready(p) != "a" || !p.History.KeepUntil.Equal(at(530)) {
		t.Errorf("the ready backends are %q until %v", ready(p), p.History.KeepUntil)
	}
}

func TestANewLeaderRecallsWhatWasKept(t *testing.T) {
	s := snapshotOf(map[string]*v1alpha1.PeerEndpoint{"a": peerIn("a", v1alpha1.ReasonLeaseExpired, 100)})
	for name, test := range map[string]struct {
		hadReady bool
		keeping  time.Time
		want     string
	}{
		"it was being kept":              {true, at(101), "a"},
		"the loss was never acted on":    {true, time.Time{}, "a"},
		"the balancer was already empty": {false, time.Time{}, ""},
		"others were kept, and are gone": {true, at(500), ""},
	} {
		if got := ready(Make(s, v1alpha1.LivenessLossKeepBackends, Recall(s, test.hadReady, test.keeping), at(1000))); got != test.want {
			t.Errorf("%s: the ready backends are %q, want %q", name, got, test.want)
		}
	}
}

func TestPlansOfRandomHistoriesKeepOnlyTheLost(t *testing.T) {
	reasons := []string{v1alpha1.ReasonReady, v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonLeaseExpired,
		v1alpha1.ReasonReleased, v1alpha1.ReasonDraining, v1alpha1.ReasonNotReady, "NotReadyThenExpired"}
	keeps := 0
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		peers, states := map[string]*v1alpha1.PeerEndpoint{}, map[string]string{}
		var past History
		for now := 1; now < 300; now += 1 + random.IntN(12) {
			name := string(rune('a' + random.IntN(4)))
			states[name] = reasons[random.IntN(len(reasons))]
			peers[name] = peerIn(name, states[name], now)
			s := snapshotOf(peers)
			p := Make(s, v1alpha1.LivenessLossKeepBackends, past, at(now))
			past, keeps = p.History, keeps+p.Kept
			for name, state := range states {
				gets := strings.Contains(ready(p), name)
				if state == v1alpha1.ReasonReady && !gets || gets && state != v1alpha1.ReasonReady && state != v1alpha1.ReasonLeaseExpired {
					t.Fatalf("seed %d: %s is %s, and the ready backends are %q", seed, name, state, ready(p))
				}
			}
			if again := Make(s, v1alpha1.LivenessLossKeepBackends, past, at(now)); ready(again) != ready(p) {
				t.Fatalf("seed %d: planning again turned %q into %q", seed, ready(p), ready(again))
			}
			if later := Make(s, v1alpha1.LivenessLossKeepBackends, past, at(now+10)); s.Heard && later.Kept > 0 {
				t.Fatalf("seed %d: peers are kept a whole duration after one was heard", seed)
			}
			if strict := Make(s, v1alpha1.LivenessLossRemoveBackends, past, at(now)); strict.Kept > 0 {
				t.Fatalf("seed %d: RemoveBackends kept %d", seed, strict.Kept)
			}
		}
	}
	if keeps == 0 {
		t.Error("no history kept a peer")
	}
}
