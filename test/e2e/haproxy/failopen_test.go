//go:build e2e

package haproxy

import (
	"fmt"
	"maps"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// withDefaultCheck returns a balancer that fails open, for sickly backends.
func withDefaultCheck(t testing.TB) (*local, provider.Request, string) {
	t.Helper()
	l, request, address := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Path: "/ready"}})
	request.Spec.Service = &v1alpha1.ServiceOrigin{Name: "web", UID: "1", DefaultHealthCheck: true}
	return l, request, address
}

func TestHAProxyFailsOpenWithoutTheProvider(t *testing.T) {
	t.Parallel()
	var aSick, bSick atomic.Bool
	l, request, address := withDefaultCheck(t)
	a, b := sickly(t, "a", &aSick), sickly(t, "b", &bSick)
	// a is in the configuration file, and b is added at run time.
	l.ensure(t, request, a)
	l.ensure(t, request, a, b)
	awaitChecks(t, l.HAProxy, "a UP L7OK", "a no check ", "b UP L7OK", "b no check ")
	framework.Must(t, l.Close())

	aSick.Store(true)
	awaitReaches(t, address, "b")
	session, load := framework.OpenSession(t, address), framework.StartHTTPLoad(t, 100, "http://"+address)
	bSick.Store(true)
	awaitChecks(t, l.HAProxy, "a DOWN L7STS", "a no check ", "b DOWN L7STS", "b no check ")
	load.StopClean(t)
	awaitReaches(t, address, "a", "b")
	aSick.Store(false)
	awaitReaches(t, address, "a")
	session.Expect(t, "b")
}

func TestHAProxyRepairsAndRemovesBackups(t *testing.T) {
	t.Parallel()
	var sick atomic.Bool
	sick.Store(true)
	l, request, address := withDefaultCheck(t)
	a, b := sickly(t, "a", &sick), sickly(t, "b", &sick)
	l.ensure(t, request, a, b)
	reloads := l.Reloads(t)

	for _, edit := range []string{"weight 0", "state maint", "health down"} {
		for line := range strings.Lines(l.Ask(t, "show stat -1 4 -1")) {
			if f := strings.Split(line, ","); len(f) > 1 && strings.HasPrefix(f[1], "a:") && strings.HasSuffix(f[1], ":backup") {
				l.Ask(t, fmt.Sprintf("set server %s/%s %s", f[0], f[1], edit))
			}
		}
		framework.Must(t, reaches(address, "b"))
		l.ensure(t, request, a, b)
		// A server that returns may get several turns in a row.
		awaitReaches(t, address, "a", "b")
	}

	l.ensure(t, request, b)
	awaitChecks(t, l.HAProxy, "b DOWN L7STS", "b no check ")
	if got := l.Reloads(t); got != reloads {
		t.Errorf("there were %d reloads", got-reloads)
	}
}

func TestHAProxyKeepsAffinityWhenItFailsOpen(t *testing.T) {
	t.Parallel()
	var sick atomic.Bool
	l, request, address := withDefaultCheck(t)
	request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	l.ensure(t, request, sickly(t, "a", &sick), sickly(t, "b", &sick))
	awaitChecks(t, l.HAProxy, "a UP L7OK", "a no check ", "b UP L7OK", "b no check ")
	before := framework.BackendsByClient(t, address)

	sick.Store(true)
	awaitChecks(t, l.HAProxy, "a DOWN L7STS", "a no check ", "b DOWN L7STS", "b no check ")
	if strings.HasPrefix(l.Ask(t, "show version"), "3.0.") {
		// This version alone hashes a server's whole number, so clients move once. The manual says so.
		before = framework.BackendsByClient(t, address)
	}
	if after := framework.BackendsByClient(t, address); !maps.Equal(before, after) {
		t.Errorf("the clients have moved from %v to %v", before, after)
	}
}
