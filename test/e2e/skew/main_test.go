//go:build e2e

// Package skew runs the last release, built from git history, beside today's code.
package skew

import (
	"flag"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "3")
	framework.Main(m)
}

// version is one of the two builds.
type version string

const (
	released version = "released"
	current  version = "current"
)

func (v version) program(t testing.TB, name string) string {
	t.Helper()
	if v == released {
		return framework.Released(t, name)
	}
	return framework.Binary(t, name)
}

func (v version) other() version {
	if v == released {
		return current
	}
	return released
}

// restartServer restarts a server in place as this version.
func (v version) restartServer(t *testing.T, server *framework.Server) {
	t.Helper()
	server.Path = v.program(t, "peer-apiserver")
	server.Restart(t)
	server.WaitReady(t)
	if v == released {
		// When aggregated, the release passes /readyz before it has loaded the host cluster's client CAs.
		server.Await(t, "the release to know its admin", func() error {
			_, err := server.Direct.Raw(t.Context(), "/metrics")
			return err
		})
	}
}

// restartBalancer restarts a balancer host in place as this version.
func (v version) restartBalancer(t *testing.T, balancer *framework.Balancer) {
	t.Helper()
	balancer.Path = v.program(t, "peer-balancer")
	balancer.Restart(t)
	balancer.WaitListening(t)
}

// A test of two builds proves nothing if they are the same one.
func TestSkewTheBuildsDiffer(t *testing.T) {
	for _, name := range []string{"peer-apiserver", "peer-agent", "peer-balancer", "kubectl-peering"} {
		printed := map[version]string{}
		for _, v := range []version{released, current} {
			var err error
			printed[v], err = framework.Run(framework.Command{Path: v.program(t, name), Args: []string{"--version"}}, "")
			framework.Must(t, err)
		}
		if printed[released] == printed[current] {
			t.Errorf("both builds of %s print %q", name, printed[current])
		}
	}
}
