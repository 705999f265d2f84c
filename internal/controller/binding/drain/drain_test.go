package drain

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func at(seconds int) time.Time { return time.Unix(1e9+int64(seconds), 0) }

// draining returns a drain that began within the second that ends at 100.
func draining(selected bool, message string) *Drain {
	peer := &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Status: v1alpha1.PeerEndpointStatus{Conditions: []metav1.Condition{{
		Type: v1alpha1.ConditionDrained, Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonDraining, Message: message, LastTransitionTime: metav1.NewTime(at(99)),
	}}}}
	if selected {
		peer.Labels = map[string]string{"app": "web"}
	}
	return Of(peer)
}

func TestProgressOfADrain(t *testing.T) {
	spec := &v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "web"}}}
	in := []provider.Backend{{Name: "p", State: provider.BackendReady}}
	out := []provider.Backend{{Name: "p", State: provider.BackendDraining}}
	apply := func(k *Tracker, backends []provider.Backend, when int) {
		k.Sending(backends)
		k.Applied(&plan.Applied{Plan: &plan.Plan{Source: spec, Backends: backends}}, at(when))
	}
	inherit := func(k *Tracker, draining int32, reportsConnections bool) {
		*k = NewTracker(&v1alpha1.LBBinding{Status: v1alpha1.LBBindingStatus{AppliedSpec: spec, Backends: &v1alpha1.BackendCounts{Draining: draining}}}, true, reportsConnections)
	}
	// The drain timeout is 30 s.
	for name, test := range map[string]struct {
		history  func(*Tracker)
		selected bool
		want     Progress
	}{
		"never in service":           {func(k *Tracker) { apply(k, out, 101) }, true, Progress{}},
		"sent, with no answer":       {func(k *Tracker) { k.Sending(in) }, true, Progress{Serving: true}},
		"in service":                 {func(k *Tracker) { apply(k, in, 1) }, false, Progress{Serving: true}},
		"taken out late":             {func(k *Tracker) { apply(k, in, 1); apply(k, out, 120) }, true, Progress{From: at(120), Until: at(150)}},
		"relabelled before":          {func(k *Tracker) { apply(k, in, 1); apply(k, nil, 90) }, false, Progress{From: at(90), Until: at(120)}},
		"out and sent again":         {func(k *Tracker) { apply(k, in, 1); apply(k, nil, 2); k.Sending(in) }, true, Progress{Serving: true}},
		"a new leader, no call":      {func(k *Tracker) { inherit(k, 0, false) }, false, Progress{Serving: true}},
		"stuck, and selecting":       {func(k *Tracker) { inherit(k, 0, false); k.CannotApply() }, true, Progress{Serving: true}},
		"stuck, and not selecting":   {func(k *Tracker) { inherit(k, 0, false); k.CannotApply() }, false, Progress{}},
		"applied by the last leader": {func(k *Tracker) { inherit(k, 1, false); apply(k, out, 120) }, true, Progress{From: at(120), Until: at(130)}},
		"the provider times it":      {func(k *Tracker) { inherit(k, 1, true); apply(k, out, 120) }, true, Progress{From: at(120), Until: at(150)}},
		"applied only by this one":   {func(k *Tracker) { inherit(k, 0, false); apply(k, out, 120) }, true, Progress{From: at(120), Until: at(150)}},
		"perhaps relabelled":         {func(k *Tracker) { inherit(k, 0, false); apply(k, nil, 120) }, false, Progress{From: at(120), Until: at(150), unsure: true}},
		"adopted":                    {func(k *Tracker) { k.Applied(&plan.Applied{Plan: &plan.Plan{Source: spec}, Adopted: true}, at(1)) }, true, Progress{Serving: true}},
		"deleted":                    {func(k *Tracker) { inherit(k, 0, false); apply(k, in, 1); k.NoBalancer() }, true, Progress{}},
		"a Node of the same name":    {func(k *Tracker) { k.Sending([]provider.Backend{{Name: "p", Node: true, State: provider.BackendReady}}) }, true, Progress{}},
		"an inherited balancer over Nodes": {func(k *Tracker) {
			*k = NewTracker(&v1alpha1.LBBinding{Status: v1alpha1.LBBindingStatus{AppliedSpec: &v1alpha1.LBBindingSpec{NodeSelector: spec.PeerSelector}}}, true, false)
		}, true, Progress{}},
	} {
		k := NewTracker(&v1alpha1.LBBinding{}, false, false)
		test.history(&k)
		if got := k.ProgressOf(draining(test.selected, "")); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

func TestADrainLastsAtLeastTheMinimum(t *testing.T) {
	spec := &v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "web"}}}
	// The minimum is 20 s, and this leader takes the peer out at 150.
	for name, test := range map[string]struct {
		timeout                      int32
		inherited, deleted, selected bool
		until                        int
	}{
		"a shorter timeout":               {timeout: 0, selected: true, until: 170},
		"a longer timeout":                {timeout: 60, selected: true, until: 210},
		"a balancer that was made again":  {timeout: 0, deleted: true, selected: true, until: 170},
		"applied late by the last leader": {timeout: 30, inherited: true, selected: true, until: 170},
		"resumed with a longer timeout":   {timeout: 90, inherited: true, selected: true, until: 190},
		"perhaps relabelled before":       {timeout: 90, inherited: true, until: 170},
	} {
		k := NewTracker(&v1alpha1.LBBinding{Status: v1alpha1.LBBindingStatus{AppliedSpec: spec, Backends: &v1alpha1.BackendCounts{Draining: 1}}}, test.inherited, false)
		k.SetMinimum(20 * time.Second)
		if test.deleted {
			k.NoBalancer()
		}
		if !test.inherited {
			k.Sending([]provider.Backend{{Name: "p", State: provider.BackendReady}})
		}
		k.Applied(&plan.Applied{Plan: &plan.Plan{Source: spec, Spec: provider.Spec{DrainTimeoutSeconds: &test.timeout}}}, at(150))
		if got, want := k.ProgressOf(draining(test.selected, "")), (Progress{From: at(150), Until: at(test.until)}); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestWhatADrainWaitsFor(t *testing.T) {
	for name, test := range map[string]struct {
		progress  Progress
		connected []string
		err       error
		want      string
	}{
		"still serving":    {progress: Progress{Serving: true}, want: "the binding web to apply"},
		"no connections":   {connected: []string{"other"}},
		"open connections": {connected: []string{"p"}, want: "connections through the binding web"},
		"no answer":        {err: errors.New("away"), want: "connections through the binding web"},
		"no counts":        {err: errors.ErrUnsupported, want: "does not report connections"},
		"perhaps never a backend, with no answer": {progress: Progress{unsure: true}, err: errors.New("away")},
		"perhaps never a backend, with no counts": {progress: Progress{unsure: true}, err: errors.ErrUnsupported},
		"perhaps never a backend, but connected":  {progress: Progress{unsure: true}, connected: []string{"p"}, want: "connections through"},
	} {
		got := draining(true, "").WaitingFor("web", test.progress, func() ([]string, error) { return test.connected, test.err })
		if !strings.Contains(got, test.want) || test.want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestTheDrainedConditionIsWrittenOnlyWhenThereIsNews(t *testing.T) {
	for name, test := range map[string]struct {
		waitingFor string
		now        int
		want       string
	}{
		"the drain is over":          {"", 100, "True Drained "},
		"it has only just begun":     {"new", 100, ""},
		"it waits for something new": {"new", 101, "False Draining new"},
		"it waits for the same":      {"old", 200, ""},
	} {
		var got string
		if peer := draining(true, "old").Update(test.waitingFor, at(test.now)); peer != nil {
			c := peer.Status.Conditions[0]
			got = strings.Join([]string{string(c.Status), c.Reason, c.Message}, " ")
		}
		if got != test.want {
			t.Errorf("%s: wrote %q, want %q", name, got, test.want)
		}
	}
}

// The tracker compares sorted lists. The model looks up each peer by itself.
func TestTheTrackerAgreesWithFollowingEachPeer(t *testing.T) {
	spec := &v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{}}
	states := []provider.BackendState{"", provider.BackendReady, provider.BackendReady, provider.BackendDraining}
	names := strings.Split("abcdefg", "")
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		tracker, model := NewTracker(&v1alpha1.LBBinding{}, false, false), map[string]Progress{}
		var backends []provider.Backend
		for second := 0; second < 1000; second += random.IntN(20) {
			// Otherwise the same plan is sent again.
			if random.IntN(4) > 0 {
				backends = nil
				for _, name := range names {
					if state := states[random.IntN(len(states))]; state != "" {
						backends = append(backends, provider.Backend{Name: name, State: state})
					}
				}
			}
			// Otherwise the provider fails.
			applied, now := random.IntN(3) > 0, at(second)
			var got, want []string
			if tracker.Sending(backends); applied {
				got = tracker.Applied(&plan.Applied{Plan: &plan.Plan{Source: spec, Backends: backends}}, now)
			}
			for _, name := range names {
				switch {
				case slices.ContainsFunc(backends, func(b provider.Backend) bool { return b.Name == name && b.State == provider.BackendReady }):
					model[name] = Progress{Serving: true}
				case applied && model[name].Serving:
					model[name], want = Progress{From: now, Until: now.Add(provider.DefaultDrainTimeout)}, append(want, name)
				case applied && now.After(model[name].Until):
					delete(model, name)
				}
				if p := tracker.ProgressOf(&Drain{peer: &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Name: name}}}); p != model[name] {
					t.Fatalf("seed %d, second %d: %s has %+v, want %+v", seed, second, name, p, model[name])
				}
			}
			if !slices.Equal(got, want) {
				t.Fatalf("seed %d, second %d: stopped %v, want %v", seed, second, got, want)
			}
		}
	}
}
