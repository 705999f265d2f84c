package plugin

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// watchStory watches for ten seconds, in which a lease runs down all the time, a connection opens
// at second 2, and the server is down for seconds 4 to 6.
func watchStory(t *testing.T, options statusOptions, screen terminal) *fixture {
	peer := dbPeer("a", v1alpha1.ReasonReady)
	peer.Spec.Lease, peer.Status.Lease = &v1alpha1.LeasePolicy{}, &v1alpha1.LeaseRecord{}
	f, start := newFixture(dbBinding(), peer), time.Now()
	second := func() int32 { return int32(time.Since(start).Seconds()) }
	f.live = func() (*v1alpha1.LBBindingBackends, error) {
		a := passing("a")
		a.Connections = new(min(second()/2, 1))
		return &v1alpha1.LBBindingBackends{Backends: []v1alpha1.BackendStatus{a}}, nil
	}
	f.server.PrependReactor("get", "peerendpoints", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, &v1alpha1.PeerLease{Status: v1alpha1.PeerLeaseStatus{RemainingSeconds: 60 - second()}}, nil
	})
	f.server.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return second() >= 4 && second() <= 6, nil, errors.New("refused\x1b[2J")
	})
	ctx, cancel := context.WithTimeout(t.Context(), 9500*time.Millisecond)
	defer cancel()
	if err := f.watch(ctx, options, screen); err != nil {
		t.Fatal(err)
	}
	return f
}

func TestWatchInAPipePrintsEachChangeOnce(t *testing.T) {
	for output, pattern := range map[string]string{
		"":         `(?s)--- \S+:\d\d:(\d\d)\S+\nprod/db\n.*? (\d\d)s .*? Passing +(\d)\n`,
		formatJSON: `\{"time":"[^"]+:(\d\d)Z".*"leaseSeconds":(\d\d).*"connections":(\d).*\}\n`,
	} {
		synctest.Test(t, func(t *testing.T) {
			f := watchStory(t, statusOptions{output: output}, nil)
			got := regexp.MustCompile(pattern).ReplaceAllString(f.stdout.String(), "second $1, lease $2, $3 open\n") + f.stderr.String()
			want := "second 00, lease 60, 0 open\nsecond 02, lease 58, 1 open\nsecond 07, lease 53, 1 open\n" + `Warning: refused\x1b[2J; retrying` + "\n"
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestWatchOnATerminalRedrawsAndMarksStaleData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := watchStory(t, statusOptions{}, func() (int, int) { return 200, 50 })
		screens := strings.Split(f.stdout.String(), clearScreen)[1:]
		if len(screens) != 10 || f.stderr.Len() > 0 || strings.Contains(strings.Join(screens, ""), "\x1b") {
			t.Fatalf("got %q and %q", screens, &f.stderr)
		}
		if stale := screens[5]; !regexp.MustCompile(`(?s)^As of \S+:03\..*\nWarning: refused.* 57s `).MatchString(stale) {
			t.Errorf("during the outage:\n%s", stale)
		}
		if fresh := screens[9]; strings.Contains(fresh, "Warning") || !strings.Contains(fresh, " 51s ") {
			t.Errorf("after the outage:\n%s", fresh)
		}
	})
}

func TestWatchFailsIfItsFirstReadingDoes(t *testing.T) {
	expectError(t, newFixture().watch(t.Context(), statusOptions{name: "typo"}, nil), `"typo" not found`)
}

func TestFitLeavesNothingToScroll(t *testing.T) {
	const text = "a\n\n0123456789\nb\n"
	for _, test := range []struct {
		columns, rows int
		want          string
	}{
		{10, 6, text},
		{0, 0, text},
		{10, 5, "a\n\n0123456789\n(more lines: 1)\n"},
		{9, 5, "a\n\n(more lines: 2)\n"},
	} {
		if got := fit(text, test.columns, test.rows); got != test.want {
			t.Errorf("%dx%d: got %q", test.columns, test.rows, got)
		}
	}
}
