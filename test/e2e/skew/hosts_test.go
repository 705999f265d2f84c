//go:build e2e

package skew

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startWithBalancerHost starts a server of one version and a balancer host of the other.
func startWithBalancerHost(t *testing.T, v version, flags ...string) (*framework.Server, *framework.Balancer) {
	t.Helper()
	balancer := framework.NewBalancer(t, nil)
	balancer.Program = v.other().program(t, "peer-balancer")
	server := framework.StartServer(t, framework.ServerOptions{Path: v.program(t, "peer-apiserver"), ProviderConfig: framework.RemoteProvider(balancer)})
	balancer.Run(t, server, flags...)
	return server, balancer
}

// The balancer host starts at the other version than the server, and is then restarted at the server's
// version. That is an upgrade in one subtest and a rollback in the other.
func TestSkewHAProxyHost(t *testing.T) {
	t.Parallel()
	for _, v := range []version{released, current} {
		t.Run(fmt.Sprintf("%s server, %s host", v, v.other()), func(t *testing.T) {
			t.Parallel()
			server, balancer := startWithBalancerHost(t, v)
			site := startSite(t, server)
			session, master := framework.OpenSession(t, site.address), balancer.HAProxy.Master()
			site.operate(t, server)

			v.restartBalancer(t, balancer)
			site.operate(t, server)
			session.Expect(t, session.Backend)
			if now := balancer.HAProxy.Master(); now != master {
				t.Errorf("HAProxy was started anew: its master went from %d to %d", master, now)
			}
			site.finish(t, server)
		})
	}
}

func TestSkewProxyHost(t *testing.T) {
	t.Parallel()
	for _, v := range []version{released, current} {
		t.Run(fmt.Sprintf("%s server, %s host", v, v.other()), func(t *testing.T) {
			t.Parallel()
			server, balancer := startWithBalancerHost(t, v, "--provider=proxy")
			site := startSite(t, server)
			site.operate(t, server)
			site.finish(t, server)

			// Restarting the built-in proxy interrupts traffic, so site.finish has already stopped the load.
			// With the server stopped, the balancer host can only serve from the state that the other version
			// saved.
			server.Stop(t)
			v.restartBalancer(t, balancer)
			awaitAnswers(t, site.address, slices.Collect(maps.Keys(site.steady)))
		})
	}
}
