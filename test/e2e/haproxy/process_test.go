//go:build e2e

package haproxy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestHAProxyIsRestartedIfItDies(t *testing.T) {
	t.Parallel()
	for name, kill := range map[string]func(*testing.T, framework.HAProxy) error{
		"worker": func(t *testing.T, h framework.HAProxy) error { return syscall.Kill(h.Workers(t)[0], syscall.SIGKILL) },
		"master": func(_ *testing.T, h framework.HAProxy) error { return syscall.Kill(h.Master(), syscall.SIGKILL) },
		"both":   func(_ *testing.T, h framework.HAProxy) error { return h.Signal(syscall.SIGKILL) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLocal(t)
			request, address := newRequest()
			l.ensure(t, request, startBackend(t, "a"))
			l.ensure(t, request, startBackend(t, "b"))
			worker := l.Workers(t)[0]
			framework.Must(t, kill(t, l.HAProxy))
			framework.Eventually(t, "a new worker", func() error {
				if workers := l.Workers(t); len(workers) == 0 || workers[0] == worker {
					return fmt.Errorf("the workers are %v", workers)
				}
				return nil
			})
			awaitReaches(t, address, "b")
		})
	}
}

func TestHAProxyStartsWithoutABalancerWhosePortWasTaken(t *testing.T) {
	t.Parallel()
	l, a := startLocal(t), startBackend(t, "a")
	lucky, luckyAddress := newRequest()
	unlucky, unluckyAddress := newRequest()
	l.ensure(t, lucky, a)
	l.ensure(t, unlucky, a)
	framework.Must(t, l.Close())
	framework.Must(t, l.Signal(syscall.SIGKILL))
	framework.Eventually(t, "HAProxy to end", func() error {
		if framework.Dial(unluckyAddress) == nil {
			return errors.New("it still listens")
		}
		return nil
	})
	squatter := occupy(t, int(unlucky.Spec.Listeners[0].Port))

	l.open(t)
	changed := make(chan provider.Ref, 8)
	go l.Watch(t.Context(), func(ref provider.Ref) { changed <- ref })
	expectDegraded := func(want bool) {
		t.Helper()
		framework.Eventually(t, "Watch to report", func() error {
			if len(changed) == 0 {
				return errors.New("it has not")
			}
			return nil
		})
		ref := <-changed
		if status, err := l.Get(t.Context(), provider.Balancer{Ref: ref}); ref != unlucky.Ref || err != nil || strings.Contains(status.Degraded, unluckyAddress) != want {
			t.Fatalf("Watch reported %v, of which Get says %+v, %v", ref, status, err)
		}
	}
	awaitReaches(t, luckyAddress, "a")
	expectDegraded(true)
	// A success would leave the binding Ready while no client can connect.
	unlucky.Backends = []provider.Backend{a}
	if _, err := l.Ensure(t.Context(), unlucky); err == nil || !strings.Contains(err.Error(), unluckyAddress) {
		t.Errorf("Ensure of a balancer that cannot listen returned %v", err)
	}

	framework.Must(t, squatter.Close())
	awaitReaches(t, unluckyAddress, "a")
	expectDegraded(false)
	l.ensure(t, unlucky, a)
}

func TestHAProxyDirectoryHasOneOwner(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	if _, err := haproxy.New(l.config(t)); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Errorf("a second provider got error %v", err)
	}
}

func TestHAProxyChangesWeightsAndRangesWithNoReload(t *testing.T) {
	t.Parallel()
	l, a, b := startLocal(t), startBackend(t, "a"), startBackend(t, "b")
	request, address := newRequest()
	l.ensure(t, request, a, b)
	before := l.Reloads(t)

	a.Weight, b.State = 7, provider.BackendDraining
	l.ensure(t, request, a, b)
	framework.Must(t, reaches(address, "a"))
	request.Spec.SourceRanges = []netip.Prefix{netip.MustParsePrefix("127.0.1.0/24"), netip.MustParsePrefix("::/0")}
	l.ensure(t, request, a, b)
	if got := l.Reloads(t); got != before {
		t.Errorf("it reloaded %d times", got-before)
	}

	servers := l.Servers(t)
	for _, when := range []string{"before", "after"} {
		if reaches(address, "a") == nil {
			t.Errorf("%s a reload, a client outside the ranges got through", when)
		}
		if got := l.Servers(t); !slices.Equal(got, servers) || len(got) != 1 || !strings.HasSuffix(got[0], " 7") {
			t.Errorf("%s a reload the servers are %q, want only a with weight 7", when, got)
		}
		l.reload(t)
	}
}

func TestHAProxyDriftIsRepaired(t *testing.T) {
	t.Parallel()
	l, a, b := startLocal(t), startBackend(t, "a"), startBackend(t, "b")
	request, address := newRequest()
	l.ensure(t, request, a, b)
	want := l.Servers(t)
	first, _, _ := strings.Cut(want[0], " ")
	second, _, _ := strings.Cut(want[1], " ")
	proxy, _, _ := strings.Cut(first, "/")

	l.Ask(t, "set server "+first+" state maint")
	l.Ask(t, "set server "+second+" weight 9")
	l.Ask(t, "set server "+second+" addr 127.0.0.9 port 9")
	l.Ask(t, fmt.Sprintf("add server %s/stray %s", proxy, loopback(framework.FreePort())))
	request.Resync = true
	l.ensure(t, request, a, b)
	if got := l.Servers(t); !slices.Equal(got, want) {
		t.Errorf("the servers are %q, want %q", got, want)
	}
	framework.Must(t, reaches(address, "a", "b"))
}

func TestHAProxyDrainLeavesDriftForLater(t *testing.T) {
	t.Parallel()
	l, a, b, c, d := startLocal(t), startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c"), startBackend(t, "d")
	request, address := newRequest()
	l.ensure(t, request, a, b, c, d)
	key := func(i int) string { return strings.Fields(l.Servers(t)[i])[0] }
	keyOfA, keyOfC := key(0), key(2)
	expectWeightOfA := func(when, want string) {
		t.Helper()
		if got := l.Servers(t)[0]; !strings.HasSuffix(got, " "+want) {
			t.Errorf("after %s the first server is %q, want weight %s", when, got, want)
		}
	}

	l.Ask(t, "set server "+keyOfA+" weight 2")
	b.State = provider.BackendDraining
	l.ensure(t, request, a, b, c, d)
	expectWeightOfA("a drain", "2")
	if got := l.Servers(t); len(got) != 3 {
		t.Errorf("the servers in service are %q, want all but b", got)
	}

	l.Ask(t, "set server "+keyOfC+" state maint; del server "+keyOfC)
	c.State = provider.BackendDraining
	l.ensure(t, request, a, b, c, d)
	expectWeightOfA("a drain that HAProxy refused", "1")

	l.Ask(t, "set server "+keyOfA+" weight 2")
	d.State, request.Resync = provider.BackendDraining, true
	l.ensure(t, request, a, b, c, d)
	expectWeightOfA("a drain with a resync", "1")
	framework.Must(t, reaches(address, "a"))
}

func TestHAProxyDrainReachesOldWorkers(t *testing.T) {
	t.Parallel()
	l, a, b := startLocal(t), startBackend(t, "a"), startBackend(t, "b")
	request, address := newRequest()
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	l.ensure(t, request, a)
	leaving := framework.OpenSession(t, address)
	l.ensure(t, request, b)
	staying := framework.OpenSession(t, address)
	l.reload(t)
	expectConnected := func(want ...string) {
		t.Helper()
		framework.Eventually(t, "the count of connections", func() error {
			if got, err := l.Connected(t.Context(), request.Ref); err != nil || !slices.Equal(got, want) {
				return fmt.Errorf("got %q, %w; want %q", got, err, want)
			}
			return nil
		})
	}

	// A restarted provider continues the drain.
	framework.Must(t, l.Close())
	l.open(t)
	expectConnected("a", "b")
	leaving.Expect(t, "a")

	request.Spec.DrainTimeoutSeconds = new(int32(1))
	l.ensure(t, request, b)
	leaving.AwaitCut(t)
	expectConnected("b")
	staying.Expect(t, "b")

	framework.Must(t, l.Delete(t.Context(), request.Balancer))
	staying.AwaitCut(t)
}

func TestHAProxyOldWorkersAreBounded(t *testing.T) {
	t.Parallel()
	const bound = 32
	l, a := startLocal(t), startBackend(t, "a")
	request, address := newRequest()
	l.ensure(t, request, a)
	var sessions []*framework.Session
	for range bound + 1 {
		sessions = append(sessions, framework.OpenSession(t, address))
		l.reload(t)
	}
	sessions[0].AwaitCut(t)
	for _, s := range sessions[1:] {
		s.Expect(t, "a")
	}
	framework.Eventually(t, "the oldest worker to end", func() error {
		if old := len(l.Workers(t)) - 1; old != bound {
			return fmt.Errorf("there are %d old workers", old)
		}
		return nil
	})
}
