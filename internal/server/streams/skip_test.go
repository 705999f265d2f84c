package streams

import (
	"testing"
	"time"
)

func TestMoreRenewalsAreSkippedInALongerOverload(t *testing.T) {
	for _, test := range []struct {
		overload, duration time.Duration
		want               uint8
	}{
		{0, 2 * time.Second, 0},
		{time.Millisecond, 2 * time.Second, 1},
		{2100 * time.Millisecond, 2 * time.Second, 2},
		{time.Minute, 2 * time.Second, 4},
		{time.Minute, 5 * time.Second, 1},
		{time.Minute, 6 * time.Second, 0},
	} {
		if got := renewalsToSkip(test.overload, test.duration); got != test.want {
			t.Errorf("an overload of %v and a lease of %v: got %d, want %d", test.overload, test.duration, got, test.want)
		}
	}
}

func TestATimerWaitsForTheRenewalsThatWereSkipped(t *testing.T) {
	timer, start := timer{keys: keyCounts{}}, time.Unix(1e9, 0)
	runsAt := func(seconds time.Duration) bool {
		_, running := timer.check(start.Add(seconds*time.Second), start.Add(seconds*time.Second), 0)
		return running
	}
	timer.start("a", 3*time.Second, start)
	if timer.allowSkipping(2); !runsAt(4) {
		t.Error("it stopped before the peer's next renewal was late")
	}
	// The allowance is for one silence.
	if timer.renew(start.Add(4 * time.Second)); !runsAt(6) || runsAt(7) {
		t.Error("it did not stop one duration after the next renewal")
	}
}
