package proxy

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestConnectionsBeyondTheLimitAreTurnedAwayAndReported(t *testing.T) {
	f := newFixture(t)
	limited, err := newWithLimit(Config{BindAddress: f.address.Addr().String()}, 1)
	must(t, err)
	defer limited.Close()
	f.Provider = limited
	f.ensure(greeter(t, "a"))
	var reported atomic.Bool
	go f.Watch(t.Context(), func(ref provider.Ref) {
		status, _ := f.Get(t.Context(), provider.Balancer{Ref: ref})
		reported.Store(strings.Contains(status.Degraded, "limit of 1 connections; raise its limit on open files"))
	})

	first, _ := f.connect()
	if _, got := f.connect(); got != "" {
		t.Errorf("a second connection read %q", got)
	}
	eventually(t, "a report of Degraded", reported.Load)
	must(t, first.Close())
	f.awaitAnswer("a")
}

func TestTheLimitRecoversOnlyAfterAQuietSpell(t *testing.T) {
	l, now := newLimit(1), time.Now()
	for i, step := range []struct {
		after    time.Duration
		clients  int
		degraded bool
	}{
		{0, 1, false},
		{time.Second, 2, true},
		{limitRecovery - time.Second, 1, true},
		{time.Second, 2, true},
		{limitRecovery - time.Second, 0, true},
		{time.Second, 1, false},
	} {
		for range step.clients {
			l.acquire()
		}
		if step.clients > 0 {
			l.release()
		}
		now = now.Add(step.after)
		if got := l.trouble(now); (got.Message != "") != step.degraded || got.Failing {
			t.Errorf("step %d: got %+v, want degraded: %t", i, got, step.degraded)
		}
	}
}
