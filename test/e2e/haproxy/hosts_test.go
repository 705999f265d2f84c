//go:build e2e

package haproxy

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// edge is a peer-balancer and its HAProxy.
type edge struct {
	*framework.Process
	instance
	address  string
	port     int
	stateDir string
}

// planEdge settles where a peer-balancer will run, which its server needs to know first.
func planEdge(t testing.TB, host *framework.Host) *edge {
	t.Helper()
	e := &edge{address: framework.Loopback, port: framework.FreePort(), stateDir: framework.TempDir(t)}
	if host != nil {
		e.address = host.Address
	}
	e.instance = newInstance(t, filepath.Join(e.stateDir, "haproxy"))
	e.Process = &framework.Process{Command: framework.Command{Path: framework.Binary(t, "peer-balancer"), Host: host, Args: []string{
		"--listen=" + e.at(e.port), "--bind-address=" + e.address, "--state-dir=" + e.stateDir,
		"--haproxy-binary=" + framework.Tool(t, "haproxy", ""),
	}}}
	return e
}

func (e *edge) at(port int) string { return framework.HostPort(e.address, port) }

func (e *edge) url() string { return "https://" + e.at(e.port) }

func (e *edge) start(t testing.TB, certDir string) {
	t.Helper()
	e.SetFlags("--cert-dir=" + certDir)
	e.Process = framework.Start(t, e.Command)
	e.awaitListening(t)
}

func (e *edge) awaitListening(t testing.TB) {
	t.Helper()
	e.Await(t, "peer-balancer to listen", func() error { return framework.Dial(e.at(e.port)) })
}

// remoteEdge is the remote provider in the test's own process, with one peer-balancer.
type remoteEdge struct {
	*remote.Provider
	edge   *edge
	config remote.Config
}

func startRemoteEdge(t testing.TB) *remoteEdge {
	t.Helper()
	hosts, servers := framework.NewCA(t, "hosts"), framework.NewCA(t, "servers")
	host, server := hosts.Issue(t, "lb", nil, framework.Loopback), servers.Issue(t, "server", nil)
	certDir := framework.TempDir(t)
	for name, file := range map[string]string{"tls.crt": host.CertFile, "tls.key": host.KeyFile, "ca.crt": servers.File} {
		framework.Must(t, os.Symlink(file, filepath.Join(certDir, name)))
	}
	e := planEdge(t, nil)
	e.SetFlags("--allowed-addresses=::1")
	e.start(t, certDir)
	r := &remoteEdge{edge: e, config: remote.Config{URLs: []string{e.url()}, CAFile: hosts.File, CertFile: server.CertFile, KeyFile: server.KeyFile}}
	r.open(t)
	return r
}

func (r *remoteEdge) open(t testing.TB) {
	t.Helper()
	var err error
	r.Provider, err = remote.New(r.config)
	framework.Must(t, err)
}

func TestRemoteHAProxyConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, conformance.Config{
		New: func(t *testing.T) provider.Provider {
			t.Parallel()
			return startRemoteEdge(t)
		},
		Restart: func(t *testing.T, old provider.Provider) provider.Provider {
			r := old.(*remoteEdge)
			r.edge.Restart(t)
			r.edge.awaitListening(t)
			r.open(t)
			return r
		},
		Traffic: true,
	})
}
