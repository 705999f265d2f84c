package probe

import (
	"context"
	"math/rand"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/quick"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var results = map[rune]v1alpha1.ProbeResult{'S': v1alpha1.ProbeSuccess, 'F': v1alpha1.ProbeFailure, 'U': v1alpha1.ProbeUnreachable}

func TestThresholds(t *testing.T) {
	// Each check is a letter. In changes, a dot is a check that changes nothing.
	for name, test := range map[string]struct {
		initial         v1alpha1.ProbeResult
		checks, changes string
	}{
		"a new target needs its successes":    {"", "SSS", ".S."},
		"a new target fails at once":          {"", "FF", "F."},
		"a success resets the failures":       {v1alpha1.ProbeSuccess, "FFSFFF", ".....F"},
		"both kinds of failure add up":        {v1alpha1.ProbeSuccess, "FUU", "..U"},
		"a failure resets the successes":      {v1alpha1.ProbeFailure, "SFSS", "...S"},
		"alternating failures change nothing": {v1alpha1.ProbeFailure, "UFUFUUU", "......U"},
	} {
		t.Run(name, func(t *testing.T) {
			v := verdict{result: test.initial, failureThreshold: 3, successThreshold: 2}
			var got []rune
			for _, check := range test.checks {
				if !v.observe(results[check]) {
					check = '.'
				}
				got = append(got, check)
			}
			if string(got) != test.changes {
				t.Errorf("got %s, want %s", string(got), test.changes)
			}
		})
	}
}

func TestVerdictChangesOnlyWhenReportedAndAlwaysSettles(t *testing.T) {
	property := func(history []uint8, last, failures, successes uint8) bool {
		v := verdict{failureThreshold: int32(failures%4) + 1, successThreshold: int32(successes%4) + 1}
		pick := func(n uint8) v1alpha1.ProbeResult { return results[rune("SFU"[n%3])] }
		for _, n := range append(history, last, last, last, last) {
			before := v.result
			if v.observe(pick(n)) != (v.result != before) {
				return false
			}
		}
		return v.result == pick(last)
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}

func TestRunReportsTransitionsOnly(t *testing.T) {
	var checks atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if n := checks.Add(1); n > 5 && n <= 10 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()
	target := targetOf(server.Listener)
	target.Period = time.Millisecond

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	at := map[v1alpha1.ProbeResult]int32{}
	get(t, v1alpha1.HTTPGetAction{}, target).Run(ctx, v1alpha1.ProbeSuccess, func(status v1alpha1.ProbeStatus) {
		at[status.Result] += checks.Load()
		if status.Result == v1alpha1.ProbeSuccess {
			cancel()
		}
	})
	if at[v1alpha1.ProbeFailure] != 8 || at[v1alpha1.ProbeSuccess] != 11 {
		t.Errorf("the verdicts came at checks %v, want Failure at 8 and Success at 11", at)
	}
}

func TestStoppingIsNoFailure(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	}))
	defer server.Close()
	get(t, v1alpha1.HTTPGetAction{}, targetOf(server.Listener)).Run(ctx, "", func(status v1alpha1.ProbeStatus) {
		t.Errorf("got the verdict %+v", status)
	})
}
