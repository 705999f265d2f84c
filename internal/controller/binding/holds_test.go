package binding

import (
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestHoldsOnADrainingPeer(t *testing.T) {
	in := []provider.Backend{{Name: "p", State: provider.BackendReady}}
	out := []provider.Backend{{Name: "p", State: provider.BackendDraining}}
	apply := func(h *holds, backends []provider.Backend, when int) {
		h.offer(backends)
		h.confirm(&held{backends: backends}, at(when))
	}
	// The drain began at 100, and the timeout is 30 s.
	for name, test := range map[string]struct {
		history  func(*holds)
		selected bool
		want     hold
	}{
		"never in service":           {func(h *holds) { apply(h, out, 101) }, true, hold{}},
		"offered, with no answer":    {func(h *holds) { h.offer(in) }, true, hold{serving: true}},
		"in service":                 {func(h *holds) { apply(h, in, 1) }, false, hold{serving: true}},
		"taken out late":             {func(h *holds) { apply(h, in, 1); apply(h, out, 120) }, true, hold{from: at(120), until: at(150)}},
		"relabelled before":          {func(h *holds) { apply(h, in, 1); apply(h, nil, 90) }, false, hold{from: at(90), until: at(120)}},
		"out and offered again":      {func(h *holds) { apply(h, in, 1); apply(h, nil, 2); h.offer(in) }, true, hold{serving: true}},
		"a new leader, no call":      {func(h *holds) { h.inherited = true }, false, hold{serving: true}},
		"stuck, and selecting":       {func(h *holds) { h.inherited, h.settled = true, true }, true, hold{serving: true}},
		"stuck, and not selecting":   {func(h *holds) { h.inherited, h.settled = true, true }, false, hold{}},
		"applied by the last leader": {func(h *holds) { h.inherited, h.knownDraining = true, 1; apply(h, out, 120) }, true, hold{from: at(120), until: at(130)}},
		"applied only by this one":   {func(h *holds) { h.inherited = true; apply(h, out, 120) }, true, hold{from: at(120), until: at(150)}},
		"perhaps relabelled":         {func(h *holds) { h.inherited = true; apply(h, nil, 120) }, false, hold{from: at(120), until: at(150), doubtful: true}},
		"adopted":                    {func(h *holds) { h.confirm(&held{adopted: true}, at(1)) }, true, hold{serving: true}},
	} {
		var h holds
		test.history(&h)
		if got := h.of("p", test.selected, at(100), 30*time.Second); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}
