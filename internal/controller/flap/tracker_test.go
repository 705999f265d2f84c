package flap

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// world plays the server and the controller around a tracker. Like the controller, it decides only
// when the tracker asks for that.
type world struct {
	*tracker
	now     time.Time
	pending sets.Set[string]
	timers  map[string]time.Time
	writes  int
}

// newWorld has the Ready peers a, b and c, and the binding web, which selects a and b.
func newWorld() *world {
	w := &world{now: time.Unix(1e9, 0), pending: sets.New[string](), timers: map[string]time.Time{}}
	w.tracker = newTracker(func(peer string) { w.pending.Insert(peer) })
	w.addPeer("a", "web")
	w.addPeer("b", "web")
	w.addPeer("c", "other")
	w.addBinding("web", "web")
	return w
}

func (w *world) addPeer(name, app string) {
	w.removePeer(name)
	w.putPeer(&v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": app}},
		Status:     v1alpha1.PeerEndpointStatus{Lease: &v1alpha1.LeaseRecord{Holder: "one"}},
	}, w.now)
	w.become(name, "Ready")
}

func selecting(app string) v1alpha1.LBBindingSpec {
	return v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}}
}

func (w *world) addBinding(name, app string) {
	w.putBinding(&v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: selecting(app),
		Status: v1alpha1.LBBindingStatus{Backends: &v1alpha1.BackendCounts{Ready: 1}},
	})
	w.settle()
}

func (w *world) editPeer(name string, edit func(*v1alpha1.PeerEndpoint)) {
	object := w.peers[name].object.DeepCopy()
	edit(object)
	w.putPeer(object, w.now)
	w.settle()
}

func (w *world) editBinding(name string, edit func(*v1alpha1.LBBinding)) {
	object := w.bindings[name].object.DeepCopy()
	edit(object)
	w.putBinding(object)
	w.settle()
}

// become gives the peer each reason in turn. NewHolder is Ready under another holder.
func (w *world) become(name string, reasons ...string) {
	for _, reason := range reasons {
		w.editPeer(name, func(object *v1alpha1.PeerEndpoint) {
			record := object.Status.Lease
			if reason == "NewHolder" {
				record.Holder, reason = record.Holder+"+", "Ready"
			}
			if record.EndTime = nil; reason == "LeaseExpired" || reason == "Released" {
				record.EndTime = new(metav1.NewMicroTime(w.now))
			}
			if reason != "LeaseExpired" {
				record.State = v1alpha1.LeaseState(reason)
			}
			object.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Reason: reason}}
		})
	}
}

// repeat takes the peer a through the reasons, once every period.
func (w *world) repeat(times int, period time.Duration, reasons ...string) {
	for range times {
		w.wait(period)
		w.become("a", reasons...)
	}
}

func (w *world) flap(times int) { w.repeat(times, time.Second, "NotReady", "Ready") }

func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	for name, at := range w.timers {
		if !at.After(w.now) {
			delete(w.timers, name)
			w.pending.Insert(name)
		}
	}
	w.settle()
}

// settle makes the pending decisions, and writes their marks.
func (w *world) settle() {
	for len(w.pending) > 0 {
		name := sets.List(w.pending)[0]
		w.pending.Delete(name)
		d := w.decide(name, w.now)
		if !d.recheckAt.IsZero() {
			w.timers[name] = d.recheckAt
		}
		if d.peer != nil && d.mark != d.peer.Status.Flapping {
			object := d.peer.DeepCopy()
			object.Status.Flapping = d.mark
			w.writes++
			w.putPeer(object, w.now)
		}
	}
}

// changeLeader replaces the tracker with one that has only the objects.
func (w *world) changeLeader() {
	old := w.tracker
	w.tracker, w.timers = newTracker(old.recheck), map[string]time.Time{}
	for _, p := range old.peers {
		w.putPeer(p.object, w.now)
	}
	for _, b := range old.bindings {
		w.putBinding(b.object)
	}
	w.settle()
}

func (w *world) delayOf(name string) int32 {
	if mark := w.peers[name].object.Status.Flapping; mark != nil {
		return mark.DelaySeconds
	}
	return 0
}

func TestWhatCountsAsFlapping(t *testing.T) {
	for name, test := range map[string]struct {
		play  func(*world)
		delay int32
	}{
		"three falls":              {func(w *world) { w.flap(3) }, 0},
		"four falls":               {func(w *world) { w.flap(4) }, 10},
		"five falls":               {func(w *world) { w.flap(5) }, 20},
		"many falls":               {func(w *world) { w.flap(100) }, 20},
		"falls far apart":          {func(w *world) { w.repeat(20, 41*time.Second, "NotReady", "Ready") }, 0},
		"new messages":             {func(w *world) { w.repeat(20, 0, "NotReady") }, 0},
		"expiries":                 {func(w *world) { w.repeat(4, time.Second, "LeaseExpired", "Ready") }, 10},
		"probes that time out":     {func(w *world) { w.repeat(4, time.Second, "Unreachable", "Ready") }, 10},
		"a crash loop":             {func(w *world) { w.repeat(4, time.Second, "LeaseExpired", "NewHolder") }, 10},
		"drains":                   {func(w *world) { w.repeat(20, 0, "Draining", "Ready") }, 0},
		"restarts":                 {func(w *world) { w.repeat(20, 0, "NotReady", "Released", "NewHolder") }, 0},
		"hand-overs":               {func(w *world) { w.repeat(20, 0, "NotReady", "NewHolder") }, 0},
		"a restart is a new start": {func(w *world) { w.flap(9); w.become("a", "Released", "NewHolder"); w.flap(3) }, 0},
		"Ready for a while":        {func(w *world) { w.flap(4); w.wait(window - time.Second) }, 10},
		"Ready for long enough":    {func(w *world) { w.flap(4); w.wait(window); w.flap(3) }, 0},
		"held out for a while":     {func(w *world) { w.flap(3); w.become("a", "NotReady"); w.wait(markLifetime - time.Second) }, 10},
		"down for good":            {func(w *world) { w.flap(3); w.become("a", "NotReady"); w.wait(markLifetime) }, 0},
		"flapping all along": {func(w *world) {
			w.flap(3)
			w.become("a", "NotReady")
			w.wait(markLifetime)
			w.become("a", "Ready", "NotReady")
		}, 20},
		"a new leader":          {func(w *world) { w.flap(4); w.changeLeader(); w.flap(1) }, 20},
		"a new leader forgives": {func(w *world) { w.flap(4); w.changeLeader(); w.wait(window) }, 0},
		"a new peer of the name": {func(w *world) {
			w.flap(3)
			w.editPeer("a", func(p *v1alpha1.PeerEndpoint) { p.UID = "new" })
			w.flap(3)
		}, 0},
		"a dropped mark": {func(w *world) { w.flap(4); w.editPeer("a", func(p *v1alpha1.PeerEndpoint) { p.Status.Flapping = nil }) }, 10},
		"a replica": {func(w *world) {
			w.editPeer("a", func(p *v1alpha1.PeerEndpoint) { p.Labels[v1alpha1.LabelRole] = v1alpha1.RolePeerAPIServer })
			w.flap(9)
		}, 0},
		"outages": {func(w *world) {
			for range 9 {
				w.repeat(1, time.Second, "LeaseExpired")
				w.become("c", "LeaseExpired", "Ready")
				w.become("a", "Ready")
			}
		}, 0},
		"expiries long after an outage": {func(w *world) {
			w.become("c", "LeaseExpired")
			w.wait(window)
			w.repeat(4, time.Second, "LeaseExpired", "Ready")
		}, 10},
		"expiries that the binding ignores": {func(w *world) {
			w.editBinding("web", func(b *v1alpha1.LBBinding) { b.Spec.OnLivenessLoss = v1alpha1.LivenessLossTrustHealthCheck })
			w.repeat(9, time.Second, "LeaseExpired", "Ready")
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld()
			if test.play(w); w.delayOf("a") != test.delay {
				t.Errorf("the delay is %d s, want %d", w.delayOf("a"), test.delay)
			}
		})
	}
}

func TestAMarkIsLiftedForABindingWithNoSteadyBackend(t *testing.T) {
	editB := func(edit func(*v1alpha1.PeerEndpoint)) func(*world) { return func(w *world) { w.editPeer("b", edit) } }
	editWeb := func(edit func(*v1alpha1.LBBinding)) func(*world) {
		return func(w *world) { w.editBinding("web", edit) }
	}
	for name, play := range map[string]func(*world){
		"the other falls":           func(w *world) { w.become("b", "NotReady") },
		"the other expires":         func(w *world) { w.become("b", "LeaseExpired") },
		"the other flaps":           func(w *world) { w.become("b", slices.Repeat([]string{"NotReady", "Ready"}, 4)...) },
		"the other is deleted":      func(w *world) { w.removePeer("b"); w.settle() },
		"the other has weight 0":    editB(func(p *v1alpha1.PeerEndpoint) { p.Spec.Weight = new(int32(0)) }),
		"the other is relabelled":   editB(func(p *v1alpha1.PeerEndpoint) { p.Labels = nil }),
		"the other fails the check": editWeb(func(b *v1alpha1.LBBinding) { b.Status.Backends.Failing = 1 }),
		"the other is skipped":      editWeb(func(b *v1alpha1.LBBinding) { b.Status.Skipped = []v1alpha1.SkippedBackend{{Name: "b"}} }),
		"none is ready":             editWeb(func(b *v1alpha1.LBBinding) { b.Status.Backends.Ready = 0 }),
		"there is no balancer":      editWeb(func(b *v1alpha1.LBBinding) { b.Status.Backends = nil }),
		"a second binding needs it": func(w *world) {
			w.editPeer("a", func(p *v1alpha1.PeerEndpoint) { p.Labels["only"] = "a" })
			w.addBinding("second", "other")
			w.editBinding("second", func(b *v1alpha1.LBBinding) { b.Spec.PeerSelector.MatchLabels = map[string]string{"only": "a"} })
		},
		"a binding that requires no one label needs it": func(w *world) {
			w.editPeer("a", func(p *v1alpha1.PeerEndpoint) { p.Labels["only"] = "a" })
			w.addBinding("second", "other")
			w.editBinding("second", func(b *v1alpha1.LBBinding) {
				b.Spec.PeerSelector = &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "only", Operator: metav1.LabelSelectorOpExists}}}
			})
		},
		"the applied spec needs it": func(w *world) {
			w.become("b", "NotReady")
			w.editBinding("web", func(b *v1alpha1.LBBinding) { b.Spec, b.Status.AppliedSpec = selecting("other"), new(b.Spec) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld()
			w.flap(4)
			if play(w); w.delayOf("a") != 0 {
				t.Error("the peer is still marked")
			}
			w.removeBinding("web")
			w.removeBinding("second")
			if w.settle(); w.delayOf("a") != 10 {
				t.Error("the peer is not marked again once no binding needs it")
			}
		})
	}
}

func TestAMarkIsWrittenOnlyWhenItsDelayGrows(t *testing.T) {
	w := newWorld()
	if w.flap(100); w.writes != 2 {
		t.Errorf("100 falls made %d writes, want 2", w.writes)
	}
}

// countingSelector counts the peers that it is tried on.
type countingSelector struct {
	labels.Selector
	tries *int
}

func (s countingSelector) Matches(l labels.Labels) bool {
	*s.tries++
	return s.Selector.Matches(l)
}

func TestTheWorkForAPeerDoesNotGrowWithTheFleet(t *testing.T) {
	triesPerPeer := func(bindings, peersInEach int) int {
		w, tries := newWorld(), 0
		for i := range bindings {
			app := fmt.Sprint("app-", i)
			w.addBinding(app, app)
			selectors := w.bindings[app].selectors
			selectors[0] = countingSelector{selectors[0], &tries}
		}
		peers := bindings * peersInEach
		for i := range peers {
			w.addPeer(fmt.Sprint(i), fmt.Sprint("app-", i%bindings))
		}
		// Half of each binding's peers flap, and the other half expire once.
		for i := range peers / 2 {
			w.become(fmt.Sprint(i), slices.Repeat([]string{"NotReady", "Ready"}, fallsToFlap)...)
			w.become(fmt.Sprint(peers-1-i), "LeaseExpired", "Ready")
		}
		if w.delayOf("0") == 0 {
			t.Fatal("a flapping peer is not marked")
		}
		return tries / peers
	}
	few := triesPerPeer(1, 10)
	for _, fleet := range [][2]int{{1000, 10}, {1, 5000}} {
		if many := triesPerPeer(fleet[0], fleet[1]); many > 2*few {
			t.Errorf("in %d bindings of %d, selectors are tried %d times for each peer, and in one of 10, %d times", fleet[0], fleet[1], many, few)
		}
	}
}

// The tracker's indexes are checked against a search of all the objects.
func TestOnlyThePeersThatEveryBindingCanSpareAreMarked(t *testing.T) {
	marked := 0
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		pick := func(from ...string) string { return from[random.IntN(len(from))] }
		w := newWorld()
		for step := range 400 {
			name, app, binding := pick("a", "a", "a", "b", "b", "c", "d"), pick("web", "other"), pick("web", "second")
			switch roll := random.IntN(100); {
			case w.peers[name] == nil:
				w.addPeer(name, app)
			case roll < 1:
				w.removePeer(name)
			case roll < 2:
				w.changeLeader()
			case roll < 4:
				w.removeBinding(binding)
			case roll < 8:
				w.addBinding(binding, app)
			case roll < 12:
				w.editPeer(name, func(p *v1alpha1.PeerEndpoint) { p.Labels["app"] = app })
			case roll < 15:
				w.become(name, pick("Draining", "Released", "NewHolder"))
			default:
				w.become(name, pick("Ready", "Ready", "Ready", "NotReady", "NotReady", "LeaseExpired"))
			}
			w.wait(time.Duration(random.ExpFloat64() * float64(3*time.Second)))
			for name, p := range w.peers {
				if err := w.checkMark(p); err != nil {
					t.Fatalf("seed %d, step %d, peer %s: %v", seed, step, name, err)
				}
				if w.delayOf(name) > 0 {
					marked++
				}
			}
		}
		for _, name := range slices.Collect(maps.Keys(w.peers)) {
			w.removePeer(name)
		}
		w.removeBinding("web")
		w.removeBinding("second")
		if w.ready != 0 || len(w.lost)+len(w.index.peers)+len(w.index.bindings) != 0 {
			t.Fatalf("seed %d: with no objects, the tracker still has %+v", seed, w.tracker)
		}
	}
	if marked == 0 {
		t.Error("no peer was ever marked")
	}
}

func (w *world) checkMark(p *peer) error {
	want := p.mark(nil, w.now) != nil
	for _, b := range w.bindings {
		selects := func(p *peer) bool { return p.object.Labels["app"] == b.object.Spec.PeerSelector.MatchLabels["app"] }
		if selects(p) {
			want = want && slices.ContainsFunc(slices.Collect(maps.Values(w.peers)), func(other *peer) bool {
				return other != p && selects(other) && other.isReady() && !other.flaps()
			})
		}
	}
	if delay := w.delayOf(p.object.Name); delay > 0 != want || delay > 20 || len(p.falls) > fallsToFlap {
		return fmt.Errorf("the delay is %d s after %d falls, and a mark is wanted: %t", delay, len(p.falls), want)
	}
	return nil
}
