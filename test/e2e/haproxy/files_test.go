//go:build e2e

package haproxy

// A change that needs no reload rewrites only its own balancer in the files. Others must still be able to use them.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestSomeoneElsesReloadKeepsEveryChange(t *testing.T) {
	t.Parallel()
	l, a, b, c := startLocal(t), startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	first, firstAddress := newRequest()
	second, secondAddress := newRequest()
	l.ensure(t, first, a)
	l.ensure(t, second, a)
	// These outgrow the balancer's room in the files, and then leave a long line of spaces.
	var crowd []provider.Backend
	for n := range 300 {
		crowd = append(crowd, backendAt(fmt.Sprint("crowd-", n), framework.Loopback, int(a.Ports[0].Port)))
	}
	l.ensure(t, first, b)
	l.ensure(t, second, crowd...)
	l.ensure(t, first, c)
	l.ensure(t, second, b)

	framework.Must(t, l.Close())
	old := l.Workers(t)[0]
	framework.Must(t, syscall.Kill(l.Master(), syscall.SIGUSR2))
	framework.Eventually(t, "the old worker to end", func() error {
		if slices.Contains(l.Workers(t), old) {
			return errors.New("it still runs")
		}
		return nil
	})
	framework.Must(t, errors.Join(reaches(firstAddress, "c"), reaches(secondAddress, "b")))
}

func TestARollbackAfterACrashKeepsEveryChange(t *testing.T) {
	t.Parallel()
	e := framework.NewBalancer(t, nil)
	s := startWithEdges(t, e)
	s.addPeer(t, "a", framework.Loopback)
	ports := []int{s.addBinding(t, "one"), s.addBinding(t, "two")}
	s.addPeer(t, "b", framework.Loopback)
	s.removePeer(t, "a")
	for _, port := range ports {
		awaitReaches(t, e.At(port), "b")
	}
	// The host saves a change before it makes the next.
	s.patchPeer(t, "b", `{"weight":7}`)
	framework.Eventually(t, "a later change", func() error {
		if servers := e.HAProxy.Servers(t); !strings.HasSuffix(servers[0], " 7") {
			return fmt.Errorf("the servers are %q", servers)
		}
		return nil
	})

	// With no server, nothing can correct an outdated state.
	s.Kill(t)
	powerOff(t, e, ports[0])
	e.Program = framework.Released(t, "peer-balancer")
	e.Run(t, s.Server, "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
	for _, port := range ports {
		awaitReaches(t, e.At(port), "b")
	}
}
