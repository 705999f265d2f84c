package app

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestASmallHeapMayGrowMoreThanALargeOne(t *testing.T) {
	for mebibytes, want := range map[uint64]int{0: 425, 12: 425, 48: 125, 96: 75, 480: 35, 1 << 20: 25} {
		if got := gcPercent(mebibytes << 20); got != want {
			t.Errorf("with %d MiB live: %d%%, want %d%%", mebibytes, got, want)
		}
	}
}

func TestTheGCPercentFollowsTheHeapUnlessGOGCIsSet(t *testing.T) {
	current := func() uint64 {
		sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	await := func(what string, reached func(percent uint64) bool) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); !reached(current()); time.Sleep(time.Millisecond) {
			if runtime.GC(); time.Now().After(deadline) {
				t.Fatalf("with %s the GC percent stays %d%%", what, current())
			}
		}
	}
	before := current()
	t.Setenv("GOGC", "100")
	if tuneGC(); current() != before {
		t.Fatalf("GOGC is set, yet the GC percent became %d%%", current())
	}
	t.Setenv("GOGC", "")
	tuneGC()
	ballast := make([]byte, 200<<20)
	await("a large heap", func(percent uint64) bool { return percent < 80 })
	runtime.KeepAlive(ballast)
	await("a small heap", func(percent uint64) bool { return percent > 200 })
}
