//go:build e2e

package haproxy

// With a health check, only a backend that passes gets connections.

import (
	"io"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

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

func TestHAProxyReloadKeepsAVerdictThatIsUnderWay(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	var sick atomic.Bool
	var once sync.Once
	failing := make(chan struct{})
	slow := serveBackend(t, "slow", framework.Loopback, httpServer(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ready" && sick.Load() {
			once.Do(func() { close(failing) })
			time.Sleep(700 * time.Millisecond)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, "slow")
	}).Serve)
	l.ensure(t, request, slow, startMember(t, "b", false).Backend)
	awaitReaches(t, address, "slow", "b")

	sick.Store(true)
	select {
	case <-failing:
	case <-time.After(framework.Timeout):
		t.Fatal("the backend is not checked")
	}
	l.reload(t)
	framework.Must(t, reaches(address, "b"))
}

func TestHAProxyFollowsChecksThroughAnySequenceOfChanges(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	steady, good, bad := startMember(t, "steady", false), startMember(t, "good", false), startMember(t, "bad", true)
	l.ensure(t, request, steady.Backend)
	awaitReaches(t, address, "steady")
	load := framework.StartHTTPLoad(t, 200, "http://"+address)

	random := rand.New(rand.NewPCG(1, 2))
	states := []provider.BackendState{provider.BackendReady, provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	for i := range 150 {
		backends := []provider.Backend{steady.Backend}
		for _, m := range []*member{good, bad} {
			if n := random.IntN(len(states) + 1); n < len(states) {
				backends = append(backends, m.in(states[n]))
			}
		}
		if i%25 == 0 {
			request.Spec.IdleTimeoutSeconds = new(int32(never + i))
		}
		l.ensure(t, request, backends...)
		// Changes fall before, during and after first checks.
		time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond)
	}
	l.ensure(t, request, steady.Backend, good.Backend, bad.Backend)
	awaitChecks(t, l.HAProxy, "bad DOWN L7STS", "good UP L7OK", "steady UP L7OK")
	load.StopClean(t)
	bad.expectNoRequests(t, "the changes")
}
