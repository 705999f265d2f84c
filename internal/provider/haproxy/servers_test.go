package haproxy

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// These are checked servers in each state that matters.
var (
	passing    = liveServer{exists: true, weight: 1, hasCheck: true, checking: true, result: passed, health: 3}
	failing    = liveServer{exists: true, weight: 1, hasCheck: true, checking: true, result: failed, down: true}
	pending    = liveServer{exists: true, weight: 1, hasCheck: true, checking: true, down: true}
	drainingUp = liveServer{exists: true, hasCheck: true, result: passed, health: 3}
)

func edited(l liveServer, edit func(*liveServer)) liveServer {
	edit(&l)
	return l
}

func weightless(l liveServer) liveServer { return edited(l, func(l *liveServer) { l.weight = 0 }) }

func TestStepsNeverLetAnUnprovenServerHaveTraffic(t *testing.T) {
	add := func(name string) string {
		return strings.ReplaceAll("add server N; enable health N; set server N state drain; set server N health down; set server N state ready", "N", name)
	}
	remove := func(name string) string { return "set server " + name + " state maint; del server " + name }
	restart := remove("a") + "; " + add("a")
	inState := func(state provider.BackendState) func(*provider.Request) {
		return func(r *provider.Request) { r.Backends[0].State = state }
	}
	checked := func(r *provider.Request) { r.Spec.HealthCheck = &v1alpha1.Probe{} }
	old := mustBuild(t, nil, healthy(checked), epoch)
	noise := regexp.MustCompile(`id:15432/|:[0-9a-f]{8}| 192\.[^;]*`)

	for name, test := range map[string]struct {
		a, standIn liveServer
		change     func(*provider.Request)
		want       []string
	}{
		"no change": {a: passing},
		"traffic is given before it is taken": {
			a: passing, change: func(r *provider.Request) { r.Backends[0] = backend("c", "192.0.2.3") },
			want: []string{"disable health a", add("c"), "set server a weight 0"},
		},
		"weights": {
			a: passing, change: func(r *provider.Request) { r.Backends[0].Weight, r.Backends[1].Weight = 0, 2 },
			want: []string{"set server b weight 2", "set server a weight 0"},
		},
		"not ready stays checked":  {a: passing, change: inState(provider.BackendNotReady), want: []string{"set server a weight 0"}},
		"failing":                  {a: failing},
		"failing, and turns Ready": {a: weightless(failing), want: []string{restart, "set server a weight 1"}},
		"pending, and turns Ready": {a: weightless(pending), want: []string{"set server a weight 1"}},
		"missed its first check":   {a: edited(pending, func(l *liveServer) { l.ageSeconds = 2 }), want: []string{restart}},
		"a slow first check":       {a: edited(pending, func(l *liveServer) { l.ageSeconds, l.inProgress = 2, true })},
		"left in maintenance":      {a: edited(pending, func(l *liveServer) { l.disabled = true }), want: []string{restart, "set server a state ready"}},
		"a crash before a reload":  {a: edited(passing, func(l *liveServer) { l.checking = false }), want: []string{"enable health a"}},
		"passing, and drains": {
			a: passing, change: inState(provider.BackendDraining),
			want: []string{"disable health a", add("a:check") + "; set server a:check health up", "set server a weight 0"},
		},
		"failing, and drains": {
			a: failing, change: inState(provider.BackendDraining), want: []string{"disable health a", add("a:check"), "set server a weight 0"},
		},
		"fails while it drains": {a: drainingUp, standIn: weightless(failing), change: inState(provider.BackendDraining)},
		"passes after a drain": {
			a: drainingUp, standIn: weightless(passing), want: []string{"set server a health up; enable health a", remove("a:check"), "set server a weight 1"},
		},
		"fails after a drain":       {a: drainingUp, standIn: weightless(failing), want: []string{restart, remove("a:check"), "set server a weight 1"}},
		"listed again":              {a: drainingUp, want: []string{"set server a health stopping; enable health a", add("a:check"), "set server a weight 1"}},
		"listed again, and waiting": {a: edited(passing, func(l *liveServer) { l.stopping = true }), standIn: weightless(pending)},
	} {
		live := liveServers{}
		place := func(s slot, key serverKey, l liveServer) {
			if l.key, l.address, l.port = key, s.Target.Addr().String(), "5432"; l.exists {
				live[key] = l
			}
		}
		place(old.slots[0], old.slots[0].key, test.a)
		place(old.slots[0], old.slots[0].standIn, test.standIn)
		place(old.slots[1], old.slots[1].key, passing)
		request := healthy(test.change)
		checked(request)
		var got []string
		for _, commands := range serverSteps(mustBuild(t, old, request, epoch), live) {
			got = append(got, noise.ReplaceAllString(strings.Join(commands, "; "), ""))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s (-want +got):\n%s", name, cmp.Diff(test.want, got))
		}
	}
}

func TestVerdicts(t *testing.T) {
	withResult := func(l liveServer, result checkResult) liveServer {
		return edited(l, func(l *liveServer) { l.result, l.ageSeconds = result, 5 })
	}
	for name, test := range map[string]struct {
		last, want v1alpha1.CheckVerdict
		server     liveServer
	}{
		"new":                          {"", v1alpha1.CheckPending, pending},
		"a first pass":                 {v1alpha1.CheckPending, v1alpha1.CheckPassing, passing},
		"a first failure":              {v1alpha1.CheckPending, v1alpha1.CheckFailing, failing},
		"below failureThreshold":       {v1alpha1.CheckPassing, v1alpha1.CheckPassing, withResult(passing, failed)},
		"below successThreshold":       {v1alpha1.CheckFailing, v1alpha1.CheckFailing, withResult(failing, passed)},
		"adopted below it":             {"", v1alpha1.CheckFailing, withResult(failing, passed)},
		"its check was restarted":      {v1alpha1.CheckFailing, v1alpha1.CheckFailing, pending},
		"HAProxy has gone":             {v1alpha1.CheckPassing, v1alpha1.CheckPending, liveServer{}},
		"a check is added":             {"", v1alpha1.CheckUnchecked, liveServer{exists: true, weight: 1}},
		"it is added with no traffic":  {"", v1alpha1.CheckPending, liveServer{exists: true}},
		"the new check fails once":     {v1alpha1.CheckUnchecked, v1alpha1.CheckUnchecked, withResult(passing, failed)},
		"someone else's reload":        {v1alpha1.CheckPassing, v1alpha1.CheckPassing, withResult(passing, noResult)},
		"adopted before it is checked": {"", v1alpha1.CheckUnchecked, withResult(passing, noResult)},
	} {
		if got := (verdict{CheckVerdict: test.last}).next(test.server); got.CheckVerdict != test.want {
			t.Errorf("%s: got %s, want %s", name, got.CheckVerdict, test.want)
		}
	}
}

func TestOnlyAPureWithdrawalIsSentAhead(t *testing.T) {
	old := mustBuild(t, nil, healthy(nil), epoch)
	withdrawn := []step{{set(old.slots[0].key, "weight 0")}}
	for name, test := range map[string]struct {
		also func(*provider.Request)
		want []step
	}{
		"nothing else":           {func(*provider.Request) {}, withdrawn},
		"it is no longer listed": {func(r *provider.Request) { r.Backends = r.Backends[1:] }, withdrawn},
		"another joins":          {func(r *provider.Request) { r.Backends = append(r.Backends, backend("c", "192.0.2.3")) }, nil},
		"another gains weight":   {func(r *provider.Request) { r.Backends[1].Weight++ }, nil},
		"the spec changes":       {func(r *provider.Request) { r.Spec.DrainTimeoutSeconds = new(int32(1)) }, nil},
	} {
		request := healthy(func(r *provider.Request) { r.Backends[0].State = provider.BackendDraining })
		test.also(request)
		if diff := cmp.Diff(test.want, withdrawalSteps(old, mustBuild(t, old, request, epoch))); diff != "" {
			t.Errorf("a backend drains and %s (-want +got):\n%s", name, diff)
		}
	}
}
