package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unicode"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// sees gives the host's one backend a verdict.
func (h *fakeHost) sees(verdict v1alpha1.CheckVerdict) {
	h.with(func() {
		h.backends = []provider.BackendReport{{Name: "x", Check: verdict}}
		h.version++
	})
}

// restartWith replaces the host's answers to some paths, and ends the poll that it holds.
func (h *fakeHost) restartWith(replies map[string]http.HandlerFunc) {
	h.with(func() { h.replies = replies })
	h.CloseClientConnections()
}

func (h *fakeHost) callsOf(path string) (n int) {
	h.with(func() { n = h.calls[path] })
	return n
}

func answer(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// describe gives each host's verdicts, or why it has none.
func describe(reports []provider.HostReport, err error) string {
	if err != nil {
		return err.Error()
	}
	var parts []string
	for _, r := range reports {
		part := r.Unknown
		for _, b := range r.Backends {
			part += string(b.Check)
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, " | ")
}

// followReports acts as the binding controller: it asks for a report only when WatchBackends says so.
// It starts with a balancer that passes on both hosts, and returns a function that waits for a description.
func (f *fixture) followReports(t *testing.T) (await func(want string)) {
	f.a.sees(v1alpha1.CheckPassing)
	f.b.sees(v1alpha1.CheckPassing)
	f.ensure(t, 80, "x")
	var latest atomic.Value
	due := make(chan struct{}, 1)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		defer close(due)
		f.WatchBackends(t.Context(), func(changed provider.Ref) {
			if changed != ref {
				t.Errorf("WatchBackends named %v", changed)
			}
			select {
			case due <- struct{}{}:
			default:
			}
		})
	})
	running.Go(func() {
		for range due {
			latest.Store(describe(f.ReportBackends(t.Context(), ref)))
		}
	})
	await = func(want string) {
		t.Helper()
		defer func() {
			if t.Failed() {
				t.Logf("the last report was %q", latest.Load())
			}
		}()
		eventually(t, want, func() bool { return latest.Load() == want })
	}
	await("Passing | Passing")
	return await
}

// awaitQuiet waits until a host has had no call of a path for ten polls' time.
func (h *fakeHost) awaitQuiet(t *testing.T, path string) {
	t.Helper()
	last, since := -1, time.Now()
	eventually(t, "the calls of "+path+" to stop", func() bool {
		if n := h.callsOf(path); n != last {
			last, since = n, time.Now()
		}
		return time.Since(since) > 10*minPollInterval
	})
}

func TestEachHostsVerdictsAreFollowedAndThenNothingIsCalled(t *testing.T) {
	f := newFixture(t)
	await := f.followReports(t)
	f.b.sees(v1alpha1.CheckFailing)
	await("Passing | Failing")
	f.a.sees(v1alpha1.CheckFailing)
	await("Failing | Failing")
	f.a.awaitQuiet(t, protocol.PathChanges)
	f.a.awaitQuiet(t, protocol.PathBackends)
	if reports, err := f.ReportBackends(t.Context(), ref); err != nil || reports[0].Host != f.a.URL || reports[1].Host != f.b.URL {
		t.Errorf("ReportBackends = %+v, %v", reports, err)
	}
}

func TestAHostThatIsRolledBackAndUpgradedIsNoticed(t *testing.T) {
	both := func(reply http.HandlerFunc) map[string]http.HandlerFunc {
		return map[string]http.HandlerFunc{protocol.PathBackends: reply, protocol.PathChanges: reply}
	}
	for name, test := range map[string]struct {
		replies map[string]http.HandlerFunc
		want    error
	}{
		"released":                 {both(answer(501, `{"code": "Unimplemented", "message": "no such call"}`)), errNoReports},
		"a library's 404":          {both(http.NotFound), errNoReports},
		"NotFound for a path":      {both(answer(404, `{"code": "NotFound"}`)), errNoReports},
		"reports but has no poll":  {map[string]http.HandlerFunc{protocol.PathChanges: http.NotFound}, errNoReports},
		"polls but has no reports": {map[string]http.HandlerFunc{protocol.PathBackends: http.NotFound}, errNoReports},
		"says yes to everything":   {both(answer(200, `{}`)), errBadCursor},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			await := f.followReports(t)
			f.a.restartWith(test.replies)
			f.b.sees(v1alpha1.CheckFailing)
			await(test.want.Error() + " | Failing")
			f.a.awaitQuiet(t, protocol.PathBackends)
			f.a.restartWith(nil)
			f.a.sees(v1alpha1.CheckPending)
			await("Pending | Failing")
		})
	}
}

func TestAHostThatFailsItsPingsIsUnknownUntilItIsBack(t *testing.T) {
	f := newFixture(t)
	await := f.followReports(t)
	f.follow(t, request(80, "x"))
	// As for a deposed leader. The host would still answer its reads.
	f.a.fail(protocol.CodeStale, protocol.PathPing)
	await("injected | Passing")
	f.a.setFault(nil)
	await("Passing | Passing")
}

func TestAFailedReportIsAskedForAgain(t *testing.T) {
	f := newFixture(t)
	await := f.followReports(t)
	f.a.fail(protocol.CodeFailed, protocol.PathBackends)
	f.a.sees(v1alpha1.CheckFailing)
	await("injected | Passing")
	f.a.setFault(nil)
	await("Failing | Passing")
}

func TestAHungHostDoesNotHoldUpTheOthersVerdicts(t *testing.T) {
	f := newFixture(t).withShortGrace()
	await := f.followReports(t)
	release := f.a.hang(t, protocol.PathBackends)
	// Until the call times out, which is what waiting for it would show.
	eventually(t, "a report without the hung host", func() bool {
		return describe(f.ReportBackends(t.Context(), ref)) == errNoAnswerYet.Error()+" | Passing"
	})
	f.b.sees(v1alpha1.CheckFailing)
	await(errNoAnswerYet.Error() + " | Failing")
	release()
	await("Passing | Failing")
}

func TestWithEveryHostHungAReportEndsWithItsContext(t *testing.T) {
	f := newFixture(t)
	f.a.hang(t, protocol.PathBackends)
	f.b.hang(t, protocol.PathBackends)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if got := describe(f.ReportBackends(ctx, ref)); got != "no answer yet | no answer yet" {
		t.Errorf("got %q", got)
	}
}

func TestAHostThatIsAlwaysSlowIsHeardAndThenLeftAlone(t *testing.T) {
	f := newFixture(t).withShortGrace()
	await := f.followReports(t)
	f.a.setFault(func(string, protocol.Ensure) *protocol.Error {
		time.Sleep(3 * shortGrace)
		return nil
	})
	f.a.sees(v1alpha1.CheckFailing)
	await("Failing | Passing")
	f.a.awaitQuiet(t, protocol.PathBackends)
	await("Failing | Passing")
}

func TestAHostThatMissedTheLastEnsureIsUnknownUntilItHasIt(t *testing.T) {
	f := newFixture(t).withShortGrace()
	await := f.followReports(t)
	release := f.a.hang(t, protocol.PathEnsure)
	f.ensure(t, 80, "y")
	await(errBehind.Error() + " | Passing")
	release()
	await("Passing | Passing")

	f.a.fail(protocol.CodeNotFound, protocol.PathEnsure)
	f.ensure(t, 80, "z")
	eventually(t, "the reason", func() bool {
		return describe(f.ReportBackends(t.Context(), ref)) == errBehind.Error()+": injected | Passing"
	})
	f.a.setFault(nil)
	f.ensure(t, 80, "z")
	await("Passing | Passing")
}

func TestAnEnsureThatIsUnderWayOrFailsEverywhereHidesNoReport(t *testing.T) {
	f := newFixture(t)
	f.followReports(t)
	ctx, release := context.WithCancel(t.Context())
	defer release()
	for _, h := range []*fakeHost{f.a, f.b} {
		h.setFault(func(path string, _ protocol.Ensure) *protocol.Error {
			if path != protocol.PathEnsure {
				return nil
			}
			<-ctx.Done()
			return &protocol.Error{Code: protocol.CodeUnsupported}
		})
	}
	before := f.b.callsOf(protocol.PathEnsure)
	var ensuring sync.WaitGroup
	ensuring.Go(func() { _, _ = f.Ensure(t.Context(), request(81, "x")) })
	eventually(t, "the Ensure to arrive", func() bool { return f.b.callsOf(protocol.PathEnsure) > before })
	during := describe(f.ReportBackends(t.Context(), ref))
	release()
	ensuring.Wait()
	if after := describe(f.ReportBackends(t.Context(), ref)); during != "Passing | Passing" || after != during {
		t.Errorf("got %q during it and %q after it", during, after)
	}
}

func TestAReportIsNotFoundOnlyIfEveryHostSaysSo(t *testing.T) {
	f := newFixture(t)
	if _, err := f.ReportBackends(t.Context(), ref); !errors.Is(err, provider.ErrNotFound) {
		t.Errorf("with both hosts empty: %v", err)
	}
	await := f.followReports(t)
	f.a.with(func() { clear(f.a.balancers) })
	f.a.sees(v1alpha1.CheckPending)
	await(errNoBalancer.Error() + " | Passing")
	f.ensure(t, 80, "x")
	await("Pending | Passing")
}

func TestAReportThatMakesNoSenseIsUnknown(t *testing.T) {
	f := newFixture(t)
	f.b.sees(v1alpha1.CheckPassing)
	f.ensure(t, 80, "x")
	for backends, want := range map[string]string{
		`{"name": "y", "check": "Failing", "novel": 1}, {"name": "x", "check": "Pending"}`: "PendingFailing | ",
		`{"name": "x", "check": "Up"}`:                `unknown verdict "Up"`,
		`{"name": "x"}, {"name": "y"}, {"name": "x"}`: "backend x twice",
		`{"name": "x\u001b"}`:                         `bad name "x\x1b"`,
		`null`:                                        `bad name ""`,
		`{"name": "x", "connections": -1}`:            "impossible number",
		`{"name": "x", "connections": 2147483647}`:    "impossible number",
		`{"name": "x", "connections": 2147483648}`:    "malformed",
	} {
		f.a.with(func() {
			f.a.replies = map[string]http.HandlerFunc{protocol.PathBackends: answer(200, `{"backends": [`+backends+`]}`)}
		})
		if got := describe(f.ReportBackends(t.Context(), ref)); !strings.Contains(got, want) || !strings.HasSuffix(got, " | Passing") {
			t.Errorf("%s: got %q, want %q", backends, got, want)
		}
	}
}

func FuzzBackendsReply(f *testing.F) {
	f.Add(`{"backends": [{"name": "b", "check": "Passing", "connections": 2}, {"name": "a", "check": "Failing", "message": "no\u001b[2J\n"}]}`)
	f.Add(fmt.Sprintf(`{"backends": [{"name": "a", "check": "Failing", "message": "%04000d"}]}`, 0))
	f.Fuzz(func(t *testing.T, body string) {
		reply, _ := decodeReply[protocol.BackendsReply](http.StatusOK, []byte(body))
		reports, err := checkReports(reply.Backends)
		texts := []string{fmt.Sprint(err)}
		for _, r := range reports {
			texts = append(texts, r.Name, r.Message, string(r.Check))
		}
		for _, text := range texts {
			if len([]rune(text)) > 2*maxTextLength || strings.ContainsFunc(text, unicode.IsControl) {
				t.Errorf("it passed on %q", text)
			}
		}
		if !slices.IsSortedFunc(reports, func(a, b provider.BackendReport) int { return cmp.Compare(a.Name, b.Name) }) {
			t.Errorf("out of order: %v", reports)
		}
	})
}
