//go:build e2e

package haproxy

// A reload hands the verdicts of the health checks to the new worker.

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// keepReloading edits another balancer again and again, until stop is called.
func (l *local) keepReloading(t testing.TB) (stop func()) {
	stopped := make(chan struct{})
	var reloads sync.WaitGroup
	reloads.Go(func() {
		other, _ := newRequest()
		for i := range int32(2000) {
			other.Spec.IdleTimeoutSeconds = new(i + 1)
			if _, err := l.Ensure(t.Context(), other); err != nil && t.Context().Err() == nil {
				t.Error(err)
			}
			select {
			case <-stopped:
				return
			case <-time.After(time.Duration(i%8) * 15 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() { close(stopped); reloads.Wait() })
	t.Cleanup(stop)
	return stop
}

func TestHAProxyFollowsSwitchoversDuringConstantReloads(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	primary, replica, broken := startMember(t, "a", false), startMember(t, "b", true), startMember(t, "broken", true)
	l.ensure(t, request, primary.Backend, replica.Backend, broken.Backend)
	l.awaitChecked(t, request, "a Passing", "b Failing", "broken Failing")
	l.keepReloading(t)
	// These clients go on through each switchover, which rightly cuts some of them off.
	framework.StartHTTPLoad(t, 100, "http://"+address)

	for _, want := range [][]string{{"a Failing", "b Passing"}, {"a Passing", "b Failing"}, {"a Failing", "b Passing"}} {
		primary, replica = replica, primary
		replica.sick.Store(true)
		primary.sick.Store(false)
		l.awaitChecked(t, request, append(want, "broken Failing")...)

		load, reloads := framework.StartHTTPLoad(t, 200, "http://"+address), l.Reloads(t)
		framework.Eventually(t, "more reloads", func() error {
			if got := l.Reloads(t) - reloads; got < 6 {
				return fmt.Errorf("there have been %d", got)
			}
			return nil
		})
		if result := load.StopClean(t); result.Answers[primary.Name] != result.Succeeded {
			t.Errorf("only %s passes, and the answers came from %v", primary.Name, result.Answers)
		}
	}
	broken.expectNoRequests(t, "the switchovers")
}

// A new worker counts from nothing, and here each worker checks only once.
func TestHAProxyReachesThresholdsAcrossReloads(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(never))
	request.Spec.HealthCheck = request.Spec.HealthCheck.DeepCopy()
	request.Spec.HealthCheck.FailureThreshold, request.Spec.HealthCheck.SuccessThreshold = 3, 2
	a := startMember(t, "a", false)
	l.ensure(t, request, a.Backend)
	awaitReaches(t, address, "a")

	for _, check := range []struct {
		sick bool
		want string
	}{
		{true, "a UP 2/3 L7STS"},
		{false, "a UP L7OK"},
		{true, "a UP 2/3 L7STS"},
		{true, "a UP 2/3 L7STS"},
		{true, "a DOWN L7STS"},
		{false, "a DOWN 1/2 L7OK"},
		{true, "a DOWN L7STS"},
		{false, "a DOWN 1/2 L7OK"},
		{false, "a UP L7OK"},
	} {
		before := a.checks.Load()
		a.sick.Store(check.sick)
		l.reload(t)
		a.awaitChecks(t, before+1)
		awaitChecks(t, l.HAProxy, check.want)
	}
	framework.Must(t, reaches(address, "a"))
}

func TestHAProxyGoesOnCheckingAfterItsReloadFails(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(1))
	a, b := startMember(t, "a", false), startMember(t, "b", true)
	l.ensure(t, request, a.Backend, b.Backend)
	awaitReaches(t, address, "a")
	session := framework.OpenSession(t, address)

	// The provider tries a new port before it validates the configuration. This
	// binary waits there, so that the port can be taken before the reload.
	config, dir := l.config(t), framework.TempDir(t)
	pipe, binary := filepath.Join(dir, "pipe"), filepath.Join(dir, "haproxy")
	framework.Must(t, syscall.Mkfifo(pipe, 0o600))
	script := fmt.Sprintf("#!/bin/sh\nif [ \"$1\" = -c ] && [ -p %[1]q ]; then cat %[1]q; rm %[1]q; fi\nexec %q \"$@\"\n", pipe, config.Binary)
	framework.Must(t, os.WriteFile(binary, []byte(script), 0o700))
	config.Binary = binary
	framework.Must(t, l.Close())
	var err error
	l.Provider, err = haproxy.New(config)
	framework.Must(t, err)
	t.Cleanup(func() { _ = l.Close() })

	other, _ := newRequest()
	result, reloads := make(chan error, 1), l.Reloads(t)
	go func() { _, err := l.Ensure(t.Context(), other); result <- err }()
	var writer *os.File
	framework.Eventually(t, "the validation", func() error {
		writer, err = os.OpenFile(pipe, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		return err
	})
	occupy(t, int(other.Spec.Listeners[0].Port))
	framework.Must(t, writer.Close())
	if err := <-result; err == nil || l.Reloads(t) == reloads {
		t.Fatalf("Ensure returned %v after %d reloads, want a reload that fails", err, l.Reloads(t)-reloads)
	}
	session.Expect(t, "a")
	framework.Must(t, reaches(address, "a"))

	a.sick.Store(true)
	b.sick.Store(false)
	l.awaitVerdicts(t, request, "a Failing", "b Passing")
	framework.Must(t, reaches(address, "b"))
}

func TestHAProxyKeepsANewBackendOutIfTheProviderStopsDuringTheReload(t *testing.T) {
	t.Parallel()
	l, request, address := checked(t, readyCheck(never))
	primary := startMember(t, "primary", false)
	request.Backends = []provider.Backend{primary.Backend}
	l.ensure(t, request, request.Backends...)
	awaitReaches(t, address, "primary")
	load := framework.StartHTTPLoad(t, 500, "http://"+address)

	for i := range int32(4) {
		added := startMember(t, fmt.Sprint("replica-", i), true)
		request.Backends = append(request.Backends, added.Backend)
		request.Spec.IdleTimeoutSeconds = new(never + i)
		var ensure sync.WaitGroup
		ensure.Go(func() { _, _ = l.Ensure(t.Context(), request) })
		for began := time.Now(); time.Since(began) < framework.Timeout; time.Sleep(200 * time.Microsecond) {
			if config, _ := os.ReadFile(l.File("haproxy.cfg")); bytes.Contains(config, []byte(added.Name)) {
				break
			}
		}
		framework.Must(t, l.Close())
		ensure.Wait()
		l.open(t)
		l.ensure(t, request, request.Backends...)
		added.awaitChecks(t, 1)
		added.expectNoRequests(t, "the provider stopped")
	}
	load.StopClean(t)
}
