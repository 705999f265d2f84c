//go:build e2e

package haproxy

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestFrozenWorkerIsReplacedWithinFiveSeconds(t *testing.T) {
	framework.Exclusive(t)
	l := startLocal(t)
	request, address := newRequest()
	request.Backends = []provider.Backend{startBackend(t, "a")}
	l.ensure(t, request, request.Backends...)
	old := framework.OpenSession(t, address)
	l.reload(t)
	impatient := &http.Client{Timeout: 200 * time.Millisecond, Transport: &http.Transport{DisableKeepAlives: true}}
	expectRecovery := func(fault string, freeze func(worker int)) {
		t.Helper()
		worker, began := l.Workers(t)[0], time.Now()
		freeze(worker)
		framework.Within(t, 5*time.Second-time.Since(began), "traffic after "+fault, func() error {
			if syscall.Kill(worker, 0) == nil {
				return errors.New("the worker is still there")
			}
			_, err := framework.Get(impatient, "http://"+address)
			return err
		})
		t.Logf("%s was an outage of %v", fault, time.Since(began))
		framework.Eventually(t, "changes to work again", func() error {
			_, err := l.Ensure(t.Context(), request)
			return err
		})
	}
	expectRecovery("a stopped worker", func(worker int) { framework.Must(t, syscall.Kill(worker, syscall.SIGSTOP)) })
	old.Expect(t, "a")

	// With one CPU the next worker has one thread, which HAProxy's own debugging command can put to sleep.
	var cpus, one unix.CPUSet
	framework.Must(t, unix.SchedGetaffinity(0, &cpus))
	for cpu := 0; one.Count() == 0; cpu++ {
		if cpus.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	framework.Must(t, unix.SchedSetaffinity(l.Master(), &one))
	l.reload(t)
	expectRecovery("a worker stuck in a system call", func(int) {
		conn, err := net.Dial("unix", l.File("runtime.sock"))
		framework.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = fmt.Fprintln(conn, "expert-mode on; debug dev delay 60000")
		framework.Must(t, err)
	})

	expectRecovery("a stopped master and worker", func(int) { framework.Must(t, l.Signal(syscall.SIGSTOP)) })
}

func TestFrozenOldWorkerBlocksNoChange(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))
	session := framework.OpenSession(t, address)
	l.reload(t)
	workers := l.Workers(t)
	framework.Must(t, syscall.Kill(workers[1], syscall.SIGSTOP))
	session.AwaitCut(t)
	request.Backends = []provider.Backend{startBackend(t, "b")}
	framework.Eventually(t, "a change", func() error {
		_, err := l.Ensure(t.Context(), request)
		return err
	})
	framework.Must(t, reaches(address, "b"))
	if got := l.Workers(t)[0]; got != workers[0] {
		t.Error("the current worker was replaced too")
	}
}

func TestBusyWorkerIsLeftAlone(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))
	session, workers := framework.OpenSession(t, address), l.Workers(t)

	// With all ten connections to its socket taken, the worker leaves its socket unanswered.
	for range 10 {
		conn, err := net.Dial("unix", l.File("runtime.sock"))
		framework.Must(t, err)
		defer conn.Close()
	}
	unchanged := func() error {
		if got := l.Workers(t); !slices.Equal(got, workers) {
			return fmt.Errorf("the workers are %v, and were %v", got, workers)
		}
		return nil
	}
	framework.Consistently(t, 5*time.Second, "an idle worker to stay", unchanged)
	// Then it also gets the CPU for only a moment each second.
	for range 6 {
		framework.Must(t, syscall.Kill(workers[0], syscall.SIGSTOP))
		framework.Consistently(t, time.Second, "a starved worker to stay", unchanged)
		framework.Must(t, syscall.Kill(workers[0], syscall.SIGCONT))
		session.Expect(t, "a")
	}
}
