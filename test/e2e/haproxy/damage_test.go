//go:build e2e

package haproxy

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func glob(t testing.TB, pattern ...string) []string {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(pattern...))
	framework.Must(t, err)
	if len(files) == 0 {
		t.Fatalf("no file matches %s", filepath.Join(pattern...))
	}
	return files
}

func overwrite(t testing.TB, content string, files ...string) {
	t.Helper()
	for _, file := range files {
		framework.Must(t, os.WriteFile(file, []byte(content), 0o600))
	}
}

func TestServerStartsWithAnEmptyStateFile(t *testing.T) {
	t.Parallel()
	s, h := startWithHAProxy(t)
	s.addPeer(t, "a", framework.Loopback)
	web, retained := loopback(s.addBinding(t, "web")), loopback(s.addBinding(t, "retained"))
	s.Kubectl(t, "patch", "lbbinding", "retained", "--type=merge", `--patch={"spec":{"deletionPolicy":"Retain"}}`)
	s.Kubectl(t, "delete", "lbbinding", "retained")
	loads := []*framework.Load{framework.StartHTTPLoad(t, 50, "http://"+web), framework.StartHTTPLoad(t, 50, "http://"+retained)}

	s.Kill(t)
	overwrite(t, "", h.File("state.json"))
	s.Start(t)
	s.WaitReady(t)
	s.addPeer(t, "b", framework.Loopback)
	awaitReaches(t, web, "a", "b")
	awaitReaches(t, loopback(s.addBinding(t, "late")), "a", "b")
	aside := glob(t, h.File("state.json.damaged-*"))[0]
	s.awaitDegraded(t, "web", aside)
	framework.Must(t, os.Remove(aside))
	s.awaitCondition(t, "web", v1alpha1.ConditionDegraded, metav1.ConditionFalse)
	for _, load := range loads {
		load.StopClean(t)
	}
}

func TestBalancerHostRebuildsEveryDamagedFile(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"haproxy", "proxy"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			e := framework.NewBalancer(t, nil)
			s := startWithHost(t, kind, e)
			s.addPeer(t, "a", framework.Loopback)
			ports := []int{s.addBinding(t, "one"), s.addBinding(t, "two"), s.addBinding(t, "three")}
			damaged := append(glob(t, e.StateDir, kind, "*.json"), filepath.Join(e.StateDir, "term"))
			var loads []*framework.Load
			if kind == "haproxy" {
				damaged = append(append(damaged, glob(t, e.HAProxy.File("include/*"))...), e.HAProxy.File("haproxy.cfg"))
				for _, port := range ports {
					loads = append(loads, framework.StartHTTPLoad(t, 50, "http://"+e.At(port)))
				}
			}

			e.Kill(t)
			overwrite(t, "\x00junk", damaged...)
			e.Start(t)
			e.WaitListening(t)
			s.addPeer(t, "b", framework.Loopback)
			ports = append(ports, s.addBinding(t, "late"))
			for _, port := range ports {
				awaitReaches(t, e.At(port), "a", "b")
			}
			for _, load := range loads {
				load.StopClean(t)
			}

			aside := append(glob(t, e.StateDir, kind, "*.damaged-*"), glob(t, e.StateDir, "term.damaged-*")...)
			s.awaitDegraded(t, "one", "term.damaged-")
			for _, file := range aside {
				if content, err := os.ReadFile(file); string(content) != "\x00junk" {
					t.Errorf("%s contains %q, %v", file, content, err)
				}
				framework.Must(t, os.Remove(file))
			}
			s.awaitCondition(t, "one", v1alpha1.ConditionDegraded, metav1.ConditionFalse)

			s.Kill(t)
			if kind == "haproxy" {
				powerOff(t, e, ports[0])
			}
			e.Restart(t)
			for _, port := range ports {
				awaitReaches(t, e.At(port), "a", "b")
			}
		})
	}
}

func TestACopyFromBeforeARollbackIsNotUsed(t *testing.T) {
	t.Parallel()
	e := framework.NewBalancer(t, nil)
	s := startWithEdges(t, e)
	binary := "--haproxy-binary=" + framework.Tool(t, "haproxy", "")
	s.addPeer(t, "a", framework.Loopback)
	web := e.At(s.addBinding(t, "web"))

	e.Kill(t)
	e.Program = framework.Released(t, "peer-balancer")
	e.Run(t, s.Server, binary)
	s.addPeer(t, "b", framework.Loopback)
	s.removePeer(t, "a")
	awaitReaches(t, web, "b")

	// Stop the server, so that it cannot correct an outdated state.
	s.Kill(t)
	e.Kill(t)
	overwrite(t, "", e.HAProxy.File("state.json"))
	e.Program = ""
	e.Run(t, s.Server, binary)
	framework.Must(t, reaches(web, "b"))
}

// loseState opens the provider again with neither state.json nor its copy.
func (l *local) loseState(t testing.TB) {
	t.Helper()
	framework.Must(t, l.Close())
	for _, name := range []string{"state.json", "state.copy.json"} {
		framework.Must(t, os.RemoveAll(l.File(name)))
	}
	l.open(t)
}

func TestHAProxyIsNotReloadedWhileItServesAnUnknownBalancer(t *testing.T) {
	t.Parallel()
	l, a, b := startLocal(t), startBackend(t, "a"), startBackend(t, "b")
	first, firstAddress := newRequest()
	moved, oldAddress := newRequest()
	last, lastAddress := newRequest()
	for _, request := range []provider.Request{first, moved, last} {
		l.ensure(t, request, a)
	}
	workers := l.Workers(t)
	l.loseState(t)
	l.ensure(t, first, a)
	// A restart halfway through the rebuild must not mistake the partial state for a complete one.
	framework.Must(t, l.Close())
	l.open(t)

	l.ensure(t, first, b)
	framework.Must(t, reaches(firstAddress, "b"))
	elsewhere, newAddress := newRequest()
	moved.Spec = elsewhere.Spec
	l.ensure(t, moved, b)
	fresh, freshAddress := newRequest()
	adoption := last
	adoption.PreserveBackends = true
	for _, request := range []provider.Request{fresh, adoption} {
		_, err := l.Ensure(t.Context(), request)
		if _, waits := errors.AsType[*provider.RetryError](err); !waits {
			t.Errorf("a change that would drop the unknown balancer or its backends gave error %v", err)
		}
	}
	_, port, _ := strings.Cut(lastAddress, ":")
	if status, err := l.Get(t.Context(), last.Balancer); err != nil || !strings.Contains(status.Degraded, port) {
		t.Errorf("Get of the unknown balancer = %+v, %v", status, err)
	}
	framework.Must(t, reaches(lastAddress, "a"))
	if got := l.Workers(t); !slices.Equal(got, workers) {
		t.Errorf("the workers are %v, and were %v", got, workers)
	}

	framework.Must(t, l.Delete(t.Context(), last.Balancer))
	awaitClosed(t, lastAddress)
	awaitClosed(t, oldAddress)
	awaitReaches(t, newAddress, "b")
	l.ensure(t, fresh, b)
	framework.Must(t, reaches(freshAddress, "b"))
}

func TestARebuildDoesNotWaitForADeadHAProxy(t *testing.T) {
	t.Parallel()
	l, a := startLocal(t), startBackend(t, "a")
	orphan, _ := newRequest()
	l.ensure(t, orphan, a)
	l.loseState(t)
	framework.Must(t, l.Signal(syscall.SIGKILL))
	fresh, address := newRequest()
	fresh.Backends = []provider.Backend{a}
	framework.Eventually(t, "a new balancer", func() error {
		_, err := l.Ensure(t.Context(), fresh)
		return err
	})
	framework.Must(t, reaches(address, "a"))
}

func TestALaterReleasesStateIsNotTakenForDamage(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	framework.Must(t, l.Close())
	overwrite(t, `{"version":2,"balancers":{}}`, l.File("state.json"))
	if _, err := haproxy.New(l.config(t)); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got error %v", err)
	}
}
