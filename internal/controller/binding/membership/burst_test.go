package membership

import (
	"testing"
	"time"
)

func TestOnlyABurstOverManyBindingsWaits(t *testing.T) {
	const ms = time.Millisecond
	for name, test := range map[string]struct {
		bindings, changes int
		gap, want         time.Duration
	}{
		"a lone change":         {bindings: 1000, changes: 1},
		"changes far apart":     {bindings: 1000, changes: 3, gap: 100 * ms},
		"few bindings":          {bindings: 5, changes: 3, gap: ms},
		"a burst":               {bindings: 1000, changes: 3, gap: 10 * ms, want: 120 * ms},
		"a burst with no end":   {bindings: 1000, changes: 500, gap: 10 * ms, want: time.Second},
		"a great many bindings": {bindings: 100000, changes: 2, want: maxQuiet},
	} {
		var b Burst
		start := time.Unix(1, 0)
		for i := range test.changes {
			b.note(start.Add(time.Duration(i)*test.gap), test.bindings)
		}
		if got := max(b.WaitUntil(start).Sub(start), 0); got != test.want {
			t.Errorf("%s: the first change waits %v, want %v", name, got, test.want)
		}
		if got := b.WaitUntil(time.Time{}); !got.IsZero() {
			t.Errorf("%s: a binding with no waiting change waits until %v", name, got)
		}
	}
}
