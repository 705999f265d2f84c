package overload

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyALastingOverloadHasTimeRemaining(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Signal
		s.handshakes.Store(3000)
		for _, step := range []struct{ calm, raised, want time.Duration }{
			{raised: time.Second},
			{raised: 2 * time.Second, want: 3 * time.Second},
			{calm: time.Second},
			{raised: time.Second},
		} {
			time.Sleep(step.calm)
			for range step.raised / (100 * time.Millisecond) {
				s.Raise()
				time.Sleep(100 * time.Millisecond)
			}
			if got := s.Remaining(); got != step.want {
				t.Errorf("after %+v: got %v", step, got)
			}
		}
	})
}
