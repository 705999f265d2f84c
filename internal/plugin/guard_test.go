package plugin

import (
	"errors"
	"fmt"
	"math/rand"
	"strings"
	"testing"
	"testing/quick"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func checkedBinding() *v1alpha1.LBBinding {
	binding := dbBinding()
	binding.Spec.HealthCheck = &v1alpha1.Probe{}
	return binding
}

func onHosts(backend v1alpha1.BackendStatus, verdicts ...v1alpha1.CheckVerdict) v1alpha1.BackendStatus {
	for i, verdict := range verdicts {
		host := v1alpha1.BackendOnHost{Name: fmt.Sprint("lb", i+1), Check: verdict, Connections: new(int32(0))}
		switch verdict {
		case "":
			host.Message, host.Connections = "no route", nil
		case v1alpha1.CheckFailing:
			host.Message = "timed out"
		}
		backend.Hosts = append(backend.Hosts, host)
	}
	return backend
}

func TestGuardGoesByTheLiveView(t *testing.T) {
	const (
		last       = "a is the last ready backend of lbbinding/db"
		pass, fail = v1alpha1.CheckPassing, v1alpha1.CheckFailing
	)
	type world struct {
		binding      *v1alpha1.LBBinding
		a, b         *v1alpha1.PeerEndpoint
		liveA, liveB v1alpha1.BackendStatus
	}
	lose := func(peer *v1alpha1.PeerEndpoint, live *v1alpha1.BackendStatus) {
		peer.Status, live.Reason = dbPeer("", v1alpha1.ReasonLeaseExpired).Status, v1alpha1.ReasonLeaseExpired
	}
	standBy := func(live *v1alpha1.BackendStatus) { live.Ready, live.Reason = false, v1alpha1.ReasonStandby }
	trust := func(w *world) { w.binding.Spec.OnLivenessLoss = v1alpha1.LivenessLossTrustHealthCheck }
	silence := func(w *world) {
		w.liveA, w.liveB = onHosts(v1alpha1.BackendStatus{Name: "a", Ready: true}, ""), onHosts(v1alpha1.BackendStatus{Name: "b", Ready: true}, "")
	}
	// Each case changes a world in which a and b pass, and then drains a.
	for name, test := range map[string]struct {
		change  func(*world)
		refusal string
	}{
		"both pass":         {func(*world) {}, ""},
		"it is the primary": {func(w *world) { w.liveB = failing("b") }, last},
		"it is a replica":   {func(w *world) { w.liveA = failing("a") }, ""},
		"both fail":         {func(w *world) { w.liveA, w.liveB = failing("a"), failing("b") }, "no backend of lbbinding/db passes its health check, so it may need a; use --force"},
		"it fails beside a drained primary": {func(w *world) {
			w.b, w.liveA, w.liveB.Ready = dbPeer("b", v1alpha1.ReasonDraining), failing("a"), false
		}, "may need a"},
		"both fail and it is not Ready": {func(w *world) {
			w.a, w.liveA, w.liveB = dbPeer("a", v1alpha1.ReasonNotReady), failing("a"), failing("b")
		}, ""},
		"the other is a standby":              {func(w *world) { standBy(&w.liveB) }, ""},
		"it is a standby":                     {func(w *world) { standBy(&w.liveA) }, ""},
		"it is the standby of a drained peer": {func(w *world) { standBy(&w.liveA); w.b = dbPeer("b", v1alpha1.ReasonDraining) }, last},
		"the other is pending":                {func(w *world) { w.liveB = pending("b") }, last},
		"it is pending beside a primary":      {func(w *world) { w.liveA = pending("a") }, ""},
		"it is pending and may be primary":    {func(w *world) { w.liveA, w.liveB = pending("a"), failing("b") }, last},
		"the leader has yet to see it":        {func(w *world) { w.liveA.Name, w.liveB = "gone", failing("b") }, last},
		"it is skipped":                       {func(w *world) { w.liveA, w.liveB = v1alpha1.BackendStatus{Name: "a", Reason: "Odd"}, failing("b") }, ""},
		"the other has just been drained":     {func(w *world) { w.b = dbPeer("b", v1alpha1.ReasonDraining) }, last},
		"the other has just lost weight":      {func(w *world) { w.b.Spec.Weight = new(int32(0)) }, last},
		"it has just been drained":            {func(w *world) { w.a, w.liveB = dbPeer("a", v1alpha1.ReasonDraining), failing("b") }, ""},
		"it fails on one port and serves another": {func(w *world) {
			w.liveA, w.liveB = failing("a"), failing("b")
			w.liveA.Connections = new(int32(3))
		}, last},
		"the other fails on one port":          {func(w *world) { w.liveB = failing("b"); w.liveB.Connections = new(int32(3)) }, last},
		"it is a lost primary":                 {func(w *world) { trust(w); lose(w.a, &w.liveA); w.liveB = failing("b") }, last},
		"the other is lost and trusted":        {func(w *world) { trust(w); lose(w.b, &w.liveB) }, ""},
		"the other is lost and has no verdict": {func(w *world) { trust(w); lose(w.b, &w.liveB); w.liveB.Check = "" }, last},
		"the other is lost and kept for now":   {func(w *world) { lose(w.b, &w.liveB) }, last},
		"both are lost and kept":               {func(w *world) { lose(w.a, &w.liveA); lose(w.b, &w.liveB) }, ""},
		"the other fails on one host":          {func(w *world) { w.liveA, w.liveB = onHosts(w.liveA, pass, pass), onHosts(w.liveB, pass, fail) }, last},
		"both fail on the same host":           {func(w *world) { w.liveA, w.liveB = onHosts(w.liveA, pass, fail), onHosts(w.liveB, pass, fail) }, ""},
		"one host is silent":                   {func(w *world) { w.liveA, w.liveB = onHosts(w.liveA, pass, ""), onHosts(w.liveB, pass, "") }, ""},
		"the hosts are too old to report":      {silence, ""},
		"the hosts are away": {func(w *world) {
			silence(w)
			w.binding.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionProgrammed, Reason: v1alpha1.ReasonProviderError}}
		}, "does not report its health check: no route"},
		"the hosts are away and status has yet to say so": {func(w *world) {
			silence(w)
			w.liveA.Ready, w.liveA.Reason = false, v1alpha1.ReasonChecksUnknown
		}, "does not report its health check: no route"},
		"a lost peer's verdict is unknown": {func(w *world) {
			silence(w)
			w.binding.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionDegraded, Reason: v1alpha1.ReasonChecksUnknown}}
		}, "does not report its health check: no route"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := world{checkedBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady), passing("a"), passing("b")}
				test.change(&w)
				f := newFixture(w.binding, w.a, w.b)
				f.setLive(w.liveA, w.liveB)
				err := f.drain(t.Context(), targets{name: "a"}, drainOptions{})
				if test.refusal != "" {
					expectError(t, err, test.refusal)
				}
				if f.isDraining(t, "a") != (test.refusal == "") {
					t.Errorf("spec.drain is %v, with error %v", f.isDraining(t, "a"), err)
				}
			})
		})
	}
}

func TestGuardSeesAHostThatIsLostWhileItReads(t *testing.T) {
	f := newFixture(checkedBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady))
	f.setLive(onHosts(v1alpha1.BackendStatus{Name: "a", Ready: true}, ""), onHosts(v1alpha1.BackendStatus{Name: "b", Ready: true}, ""))
	silent := f.live
	f.live = func() (*v1alpha1.LBBindingBackends, error) {
		failed := checkedBinding()
		failed.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionProgrammed, Reason: v1alpha1.ReasonProviderError}}
		if err := f.server.Tracker().Update(v1alpha1.SchemeGroupVersion.WithResource("lbbindings"), failed, failed.Namespace); err != nil {
			t.Error(err)
		}
		return silent()
	}
	expectError(t, f.drain(t.Context(), targets{name: "a"}, drainOptions{}), "does not report its health check: no route")
}

func TestGuardWaitsForAPeerThatHasJustComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, start := newFixture(checkedBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady)), time.Now()
		f.live = func() (*v1alpha1.LBBindingBackends, error) {
			b := passing("b")
			if time.Since(start) < 2*time.Second {
				b.Ready, b.Reason = false, v1alpha1.ReasonDraining
			}
			return &v1alpha1.LBBindingBackends{Backends: []v1alpha1.BackendStatus{passing("a"), b}}, nil
		}
		if err := f.drain(t.Context(), targets{name: "a"}, drainOptions{}); err != nil || time.Since(start) != 2*time.Second {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func TestGuardDoesWithoutTheViewOnlyOn404And403(t *testing.T) {
	resource := v1alpha1.Resource("lbbindings")
	for err, fallsBack := range map[error]bool{
		apierrors.NewNotFound(resource, "db"):                    true,
		apierrors.NewForbidden(resource, "db", errors.New("no")): true,
		apierrors.NewServiceUnavailable("no replica leads"):      false,
		apierrors.NewUnauthorized("expired"):                     false,
		errors.New("connection reset"):                           false,
	} {
		unselected := dbPeer("c", v1alpha1.ReasonReady)
		unselected.Labels = nil
		f := newFixture(checkedBinding(), dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady), unselected)
		f.failLive(err)
		got := f.drain(t.Context(), targets{name: "a"}, drainOptions{})
		if !fallsBack {
			expectError(t, got, "(--force skips this check): lbbinding/db: "+err.Error())
		}
		if f.isDraining(t, "a") != fallsBack || strings.Contains(f.stderr.String(), "every Ready peer counts") != fallsBack {
			t.Errorf("%v: got %v and %q", err, got, &f.stderr)
		}
		if got := f.drain(t.Context(), targets{name: "c"}, drainOptions{}); got != nil {
			t.Errorf("%v: a peer of no binding: %v", err, got)
		}
	}
}

func TestGuardRefusesExactlyTheSetsThatHoldEveryPassingPeer(t *testing.T) {
	property := func(passes, chosen uint8) bool {
		var peers []*v1alpha1.PeerEndpoint
		live, targets := map[string]*v1alpha1.BackendStatus{}, sets.New[string]()
		passes, chosen = passes%16, chosen%16
		for i, name := range []string{"a", "b", "c", "d"} {
			peers, live[name] = append(peers, dbPeer(name, v1alpha1.ReasonReady)), new(failing(name))
			if passes>>i&1 == 1 {
				live[name] = new(passing(name))
			}
			if chosen>>i&1 == 1 {
				targets.Insert(name)
			}
		}
		b, err := newBindingView(checkedBinding(), peers)
		b.live = live
		return err == nil && (len(b.lastBackends(targets, b)) > 0) == (passes != 0 && passes&^chosen == 0)
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}
