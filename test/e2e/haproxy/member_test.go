//go:build e2e

package haproxy

import (
	"fmt"
	"io"
	"net/http"
	"slices"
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

// awaitChecked is awaitVerdicts for a balancer under load, whose connections come and go.
func (l *local) awaitChecked(t testing.TB, request provider.Request, want ...string) {
	t.Helper()
	framework.Within(t, 30*time.Second, "the verdicts", func() error {
		hosts, err := l.ReportBackends(t.Context(), request.Ref)
		if err != nil {
			return err
		}
		if !slices.EqualFunc(hosts[0].Backends, want, func(b provider.BackendReport, want string) bool { return fmt.Sprint(b.Name, " ", b.Check) == want }) {
			return fmt.Errorf("got %+v, want %q", hosts[0].Backends, want)
		}
		return nil
	})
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

func (m *member) awaitChecks(t testing.TB, count int32) {
	t.Helper()
	framework.Eventually(t, "checks of "+m.Name, func() error {
		if got := m.checks.Load(); got < count {
			return fmt.Errorf("it has had %d of %d", got, count)
		}
		return nil
	})
}
