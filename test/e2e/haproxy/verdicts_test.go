//go:build e2e

package haproxy

// With a health check, only a backend that passes gets connections.

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// never is a period in which no test sees a second check.
const never = 3600

// member is a backend that fails checks of /ready while it is sick, and counts what it is asked.
type member struct {
	provider.Backend
	sick             atomic.Bool
	checks, requests atomic.Int32
}

func startMember(t testing.TB, name string, sick bool) *member {
	m := &member{}
	m.sick.Store(sick)
	m.Backend = serveBackend(t, name, framework.Loopback, httpServer(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ready" {
			if m.sick.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			m.checks.Add(1)
		} else {
			m.requests.Add(1)
		}
		_, _ = io.WriteString(w, name)
	}).Serve)
	return m
}

func (m *member) in(state provider.BackendState) provider.Backend {
	b := m.Backend
	b.State = state
	return b
}

func (m *member) expectNoRequests(t testing.TB, after string) {
	t.Helper()
	if got := m.requests.Swap(0); got > 0 {
		t.Errorf("%s got %d requests after %s", m.Name, got, after)
	}
}

func readyCheck(periodSeconds int32) v1alpha1.Probe {
	return v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Path: "/ready"}, PeriodSeconds: periodSeconds}
}

// awaitVerdicts waits for a report such as "a Passing 1", which ends in the number of connections if there are any.
func (l *local) awaitVerdicts(t testing.TB, request provider.Request, want ...string) (reports []provider.BackendReport) {
	t.Helper()
	framework.Within(t, 30*time.Second, "the verdicts", func() error {
		hosts, err := l.ReportBackends(t.Context(), request.Ref)
		if err != nil {
			return err
		}
		var got []string
		reports = hosts[0].Backends
		for _, b := range reports {
			if got = append(got, fmt.Sprint(b.Name, " ", b.Check)); b.Connections > 0 {
				got[len(got)-1] += fmt.Sprint(" ", b.Connections)
			}
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
	return reports
}

// reloadByHand reloads as an operator would, without the provider.
func (l *local) reloadByHand(t testing.TB) {
	t.Helper()
	before := l.Workers(t)[0]
	framework.Must(t, syscall.Kill(l.Master(), syscall.SIGUSR2))
	framework.Eventually(t, "the reload", func() error {
		if workers := l.Workers(t); len(workers) == 0 || workers[0] == before {
			return fmt.Errorf("the workers are %v", workers)
		}
		return nil
	})
}

func TestHAProxyKeepsAFailingBackendOut(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(never))
	primary, replica, added := startMember(t, "primary", false), startMember(t, "replica", true), startMember(t, "added", true)
	l.ensure(t, request, primary.Backend)
	awaitReaches(t, address, "primary")
	load := framework.StartHTTPLoad(t, 200, "http://"+address)

	with := func(backends ...provider.Backend) { l.ensure(t, request, append(backends, primary.Backend)...) }
	through := func(backends ...provider.Backend) func() {
		return func() { with(backends...); with(replica.Backend) }
	}
	weightless := replica.Backend
	weightless.Weight = 0
	step := func(name string, do func()) {
		t.Helper()
		do()
		awaitReaches(t, address, "primary")
		replica.expectNoRequests(t, name)
		added.expectNoRequests(t, name)
	}
	step("it was added", through(replica.Backend))
	step("NotReady", through(replica.in(provider.BackendNotReady)))
	step("weight 0", through(weightless))
	step("a drain", through(replica.in(provider.BackendDraining)))
	step("it was unlisted", through())
	step("a reload", func() { l.reload(t) })
	step("a reload while it drained", func() { with(replica.in(provider.BackendDraining)); l.reload(t); with(replica.Backend) })
	step("a new spec and backend", func() {
		request.Spec.Algorithm = v1alpha1.AlgorithmLeastConnections
		with(replica.Backend, added.Backend)
	})
	step("a restart of the provider", func() { framework.Must(t, l.Close()); l.open(t) })
	step("an operator's reload", func() { framework.Must(t, l.Close()); l.reloadByHand(t); l.open(t) })
	load.StopClean(t)

	framework.StartHTTPLoad(t, 200, "http://"+address)
	step("a restart of HAProxy", func() {
		before := primary.checks.Load()
		framework.Must(t, l.Signal(syscall.SIGKILL))
		primary.awaitChecks(t, before+1)
	})
}

func (m *member) awaitChecks(t testing.TB, count int32) {
	t.Helper()
	framework.Eventually(t, "checks of "+m.Name, func() error {
		if got := m.checks.Load(); got < count {
			return fmt.Errorf("it has had %d of %d", got, count)
		}
		return nil
	})
}

// In a rolling restart the next backend leaves as soon as this one is Ready.
func TestHAProxyChecksANewOrRestartedBackendAtOnce(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(never))
	a := startMember(t, "a", true)
	l.ensure(t, request, a.in(provider.BackendNotReady))
	l.awaitVerdicts(t, request, "a Failing")
	a.sick.Store(false)
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")

	// successThreshold is for a backend that has failed.
	request.Spec.HealthCheck = request.Spec.HealthCheck.DeepCopy()
	request.Spec.HealthCheck.SuccessThreshold = 3
	l.ensure(t, request, a.Backend)
	l.ensure(t, request, a.Backend, startMember(t, "b", false).Backend)
	awaitReaches(t, address, "a", "b")
}

// The primary is drained, demoted and put back.
func TestHAProxyGoesOnCheckingADrainingBackend(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	request.Spec.DrainTimeoutSeconds = new(int32(never))
	a, b := startMember(t, "a", false), startMember(t, "b", false)
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")
	session := framework.OpenSession(t, address)

	l.ensure(t, request, a.in(provider.BackendDraining))
	l.ensure(t, request, a.Backend)
	framework.Must(t, reaches(address, "a"))

	l.ensure(t, request, a.in(provider.BackendDraining), b.Backend)
	a.sick.Store(true)
	l.awaitVerdicts(t, request, "a Failing 1", "b Passing")
	session.Expect(t, "a")

	a.requests.Store(0)
	load := framework.StartHTTPLoad(t, 200, "http://"+address)
	l.ensure(t, request, a.Backend, b.Backend)
	session.AwaitCut(t)
	framework.Must(t, reaches(address, "b"))
	load.StopClean(t)
	a.expectNoRequests(t, "the drain")
	awaitChecks(t, l.HAProxy, "a DOWN L7STS", "b UP L7OK")
}

func TestHAProxyChecksABackendThatIsListedAgain(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(never))
	request.Spec.DrainTimeoutSeconds = new(int32(never))
	a, b := startMember(t, "a", false), startMember(t, "b", false)
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")
	session := framework.OpenSession(t, address)

	l.ensure(t, request)
	l.awaitVerdicts(t, request, "a  1")
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")
	session.Expect(t, "a")

	l.ensure(t, request, b.Backend)
	awaitReaches(t, address, "b")
	a.sick.Store(true)
	a.requests.Store(0)
	l.ensure(t, request, a.Backend, b.Backend)
	framework.Must(t, reaches(address, "b"))
	l.awaitVerdicts(t, request, "a Failing", "b Passing")
	a.expectNoRequests(t, "it was listed again")
}

func TestHAProxyHonoursTheFailureThresholdOfANewCheck(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	request, address := newRequest()
	a, idle := startMember(t, "a", true), startMember(t, "idle", true)
	l.ensure(t, request, a.Backend, idle.in(provider.BackendNotReady))
	session := framework.OpenSession(t, address)

	request.Spec.HealthCheck = new(readyCheck(never))
	l.ensure(t, request, a.Backend, idle.Backend)
	framework.Must(t, reaches(address, "a"))
	a.awaitChecks(t, 1)
	awaitChecks(t, l.HAProxy, "a UP 2/3 L7STS", "idle DOWN L7STS")
	l.awaitVerdicts(t, request, "a Unchecked 1", "idle Failing")
	session.Expect(t, "a")
}

func TestHAProxyReloadsNeverUndoAVerdict(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	a := startMember(t, "a", false)
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")

	ctx, stop := context.WithTimeout(t.Context(), framework.Timeout)
	var reloads sync.WaitGroup
	defer reloads.Wait()
	defer stop()
	reloads.Go(func() {
		other, _ := newRequest()
		for i := int32(1); ctx.Err() == nil; i++ {
			other.Spec.IdleTimeoutSeconds = new(i)
			if _, err := l.Ensure(ctx, other); err != nil && ctx.Err() == nil {
				t.Error(err)
			}
			time.Sleep(time.Duration(i%8) * 10 * time.Millisecond)
		}
	})
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: framework.Timeout}
	served := func() bool {
		response, err := client.Get("http://" + address)
		return err == nil && response.Body.Close() == nil
	}
	for round := range 6 {
		sick := round%2 == 0
		a.sick.Store(sick)
		for served() == sick && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		for until := time.Now().Add(300 * time.Millisecond); time.Now().Before(until); time.Sleep(time.Millisecond) {
			if served() == sick {
				t.Fatalf("round %d: the backend is sick = %t, and traffic followed that and then went back", round, sick)
			}
		}
	}
}
