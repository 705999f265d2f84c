//go:build e2e

package haproxy

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestHAProxyTellsWhatItSees(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	a, gone := startMember(t, "a", false), backendAt("gone", framework.Loopback, framework.FreePort())
	l.ensure(t, request, a.Backend, gone)
	l.awaitVerdicts(t, request, "a Passing", "gone Failing")
	framework.OpenSession(t, address)
	l.reload(t)
	framework.OpenSession(t, address)
	framework.Must(t, reaches(address, "a"))
	l.awaitVerdicts(t, request, "a Passing 2", "gone Failing")
	servers, err := l.Observe(t.Context(), request.ID)
	framework.Must(t, err)
	if got := servers[0].Totals; got.Connections != 5 || got.Errors != 0 || got.BytesSent == 0 || got.BytesReceived == 0 {
		t.Errorf("after five connections the totals are %+v", got)
	}

	var changes atomic.Int32
	var watch sync.WaitGroup
	t.Cleanup(watch.Wait)
	watch.Go(func() {
		l.WatchBackends(t.Context(), func(ref provider.Ref) {
			if ref == request.Ref {
				changes.Add(1)
			}
		})
	})
	awaitChanges := func(want int32) {
		t.Helper()
		framework.Eventually(t, "the watcher to be told", func() error {
			if got := changes.Load(); got != want {
				return fmt.Errorf("it was told %d times, want %d", got, want)
			}
			return nil
		})
	}
	awaitChanges(1)
	a.sick.Store(true)
	awaitChanges(2)

	want := fmt.Sprintf("%s: HTTP status 503, %s: connection refused", loopback(int(a.Ports[0].Port)), loopback(int(gone.Ports[0].Port)))
	messages := func() error {
		reports := l.awaitVerdicts(t, request, "a Failing", "gone Failing")
		if got := reports[0].Message + ", " + reports[1].Message; got != want {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	}
	framework.Eventually(t, "the reasons", messages)
	l.reload(t)
	framework.Must(t, messages())
	a.awaitChecks(t, a.checks.Load()+2)
	awaitChanges(2)
}
