package plugin

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestLastReadyBackendNeedsForce(t *testing.T) {
	type objects struct {
		binding     *v1alpha1.LBBinding
		peer, other *v1alpha1.PeerEndpoint
	}
	for name, test := range map[string]struct {
		change  func(*objects)
		refused bool
	}{
		"another is ready":                  {func(*objects) {}, false},
		"the other is not ready":            {func(o *objects) { o.other = dbPeer("b", v1alpha1.ReasonLeaseExpired) }, true},
		"the other has no weight":           {func(o *objects) { o.other.Spec.Weight = new(int32(0)) }, true},
		"the other is not chosen":           {func(o *objects) { o.other.Labels = nil }, true},
		"the other is in another namespace": {func(o *objects) { o.other.Namespace = "test" }, true},
		"the other is skipped":              {func(o *objects) { o.binding.Status.Skipped = []v1alpha1.SkippedBackend{{Name: "b"}} }, true},
		"neither is ready":                  {func(o *objects) { o.peer, o.other = dbPeer("a", "NotReady"), dbPeer("b", "NotReady") }, false},
		"the binding is for nodes":          {func(o *objects) { o.binding.Spec.PeerSelector, o.other.Labels = nil, nil }, false},
		"a refused edit moved the selector": {func(o *objects) {
			o.binding.Status.AppliedSpec = o.binding.Spec.DeepCopy()
			o.binding.Spec.PeerSelector, o.other.Labels = &metav1.LabelSelector{}, nil
		}, true},
		"it is lost, and kept": {func(o *objects) {
			o.binding.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionDegraded, Status: "True", Reason: v1alpha1.ReasonLivenessLost}}
			o.peer, o.other = dbPeer("a", v1alpha1.ReasonLeaseExpired), dbPeer("b", v1alpha1.ReasonReleased)
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			o := objects{dbBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady)}
			test.change(&o)
			f := newFixture(o.binding, o.peer, o.other)
			err := f.drain(t.Context(), targets{name: "a"}, drainOptions{})
			if test.refused {
				expectError(t, err, "a is the last ready backend of lbbinding/db; use --force")
			}
			if f.isDraining(t, "a") == test.refused {
				t.Errorf("spec.drain is %v, with error %v", test.refused, err)
			}
			if err := f.drain(t.Context(), targets{name: "a"}, drainOptions{force: true}); err != nil || !f.isDraining(t, "a") {
				t.Errorf("--force did not drain: %v", err)
			}
		})
	}
}

func TestDrainIsUndoneIfTheOthersLeftMeanwhile(t *testing.T) {
	f := newFixture(dbBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady))
	f.server.PrependReactor("patch", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		for _, name := range []string{"a", "b"} {
			peer := dbPeer(name, v1alpha1.ReasonDraining)
			peer.Spec.Drain = true
			if err := f.server.Tracker().Update(action.GetResource(), peer, "prod"); err != nil {
				t.Error(err)
			}
		}
		return false, nil, nil
	})
	expectError(t, f.drain(t.Context(), targets{name: "a"}, drainOptions{}), "the drain of a was undone")
	if f.isDraining(t, "a") {
		t.Error("a is still draining")
	}
}

func TestDrainDoesNotGuessWhenBindingsCannotBeRead(t *testing.T) {
	f := newFixture(dbPeer("a", v1alpha1.ReasonReady))
	f.server.PrependReactor("list", "lbbindings", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("down") })
	expectError(t, f.drain(t.Context(), targets{name: "a"}, drainOptions{}), "--force skips this check")
	if f.isDraining(t, "a") {
		t.Error("a is draining")
	}
}

func TestWaitShowsProgressAndRetriesWhileTheServerIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, start := newFixture(dbPeer("a", v1alpha1.ReasonReady)), time.Now()
		f.server.PrependReactor("get", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			drained := metav1.Condition{Type: v1alpha1.ConditionDrained, Status: metav1.ConditionFalse, Message: "Waiting for db."}
			switch elapsed := time.Since(start); {
			case elapsed >= 8*time.Second:
				drained.Status = metav1.ConditionTrue
			case elapsed >= 6*time.Second:
				return true, nil, errors.New("connection refused")
			}
			peer := dbPeer("a", v1alpha1.ReasonDraining)
			peer.Spec.Drain, peer.Status.Conditions = true, []metav1.Condition{drained}
			return true, peer, nil
		})
		if err := f.drain(t.Context(), targets{name: "a"}, drainOptions{wait: true}); err != nil {
			t.Fatal(err)
		}
		want := "peerendpoint/a draining\npeerendpoint/a drained\n" + "  0s: Waiting for db.\n  5s: Waiting for db.\n  6s: retrying: connection refused\n"
		if diff := cmp.Diff(want, f.stdout.String()+f.stderr.String()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestWaitEndsAtTheTimeoutOrAnUndrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(dbPeer("a", v1alpha1.ReasonReady))
		expectError(t, f.drain(t.Context(), targets{name: "a"}, drainOptions{wait: true, timeout: time.Minute}), "timed out after 1m0s; the drain goes on")
		if !f.isDraining(t, "a") {
			t.Error("the timeout lifted the drain")
		}
		if err := f.undrain(t.Context(), targets{name: "a"}); err != nil {
			t.Fatal(err)
		}
		expectError(t, f.waitDrained(t.Context(), "a", targets{name: "a"}), "someone else has lifted the drain")
	})
}

// inRack returns a Ready peer that the selector rack=1 matches.
func inRack(name string) *v1alpha1.PeerEndpoint {
	peer := dbPeer(name, v1alpha1.ReasonReady)
	peer.Labels["rack"] = "1"
	return peer
}

var rack = targets{selector: "rack=1"}

func TestASetIsJudgedAsAWholeBeforeAnyChange(t *testing.T) {
	for _, live := range []bool{false, true} {
		f := newFixture(dbBinding(), inRack("a"), inRack("b"), dbPeer("c", v1alpha1.ReasonNotReady))
		if live {
			f.setLive(passing("a"), passing("b"))
		}
		expectError(t, f.drain(t.Context(), rack, drainOptions{}), "a, b are the last ready backends of lbbinding/db; use --force to drain them")
		if slices.ContainsFunc(f.server.Actions(), func(a clienttesting.Action) bool { return a.GetVerb() == "patch" }) {
			t.Errorf("with live=%v, a peer was changed", live)
		}
	}
}

func TestUndoingASetLeavesEarlierDrains(t *testing.T) {
	earlier := inRack("b")
	earlier.Spec.Drain, earlier.Status = true, dbPeer("b", v1alpha1.ReasonDraining).Status
	f := newFixture(dbBinding(), inRack("a"), earlier, dbPeer("c", v1alpha1.ReasonReady))
	f.setLive(passing("a"), passing("c")) // The leader has yet to hear that c is leaving.
	f.server.PrependReactor("patch", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return false, nil, f.server.Tracker().Update(action.GetResource(), dbPeer("c", v1alpha1.ReasonDraining), "prod")
	})
	expectError(t, f.drain(t.Context(), rack, drainOptions{}), "the drain of a was undone")
	if f.isDraining(t, "a") || !f.isDraining(t, "b") {
		t.Error("want only b draining")
	}
}

func TestAFailureInASetNamesItsPeerAndSparesTheRest(t *testing.T) {
	f := newFixture(inRack("a"), inRack("b"))
	f.server.PrependReactor("patch", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return action.(clienttesting.PatchAction).GetName() == "a", nil, errors.New("denied")
	})
	expectError(t, f.drain(t.Context(), rack, drainOptions{wait: true}), "a: denied")
	expectError(t, f.undrain(t.Context(), rack), "a: denied")
	if got := f.stdout.String(); got != "peerendpoint/b draining\npeerendpoint/b undrained\n" {
		t.Errorf("printed %q", got)
	}
	expectError(t, f.undrain(t.Context(), targets{selector: "rack=2"}), `no peer in namespace prod matches "rack=2"`)
}

func TestTimeoutOfASetSaysHowToLiftIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(inRack("a"), inRack("b"))
		expectError(t, f.drain(t.Context(), rack, drainOptions{wait: true, timeout: time.Second}), `until "kubectl peering undrain -l 'rack=1' -n prod"`)
	})
}
