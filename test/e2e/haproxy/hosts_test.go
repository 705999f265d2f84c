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

// remoteEdge is the remote provider in the test's own process, with one peer-balancer.
type remoteEdge struct {
	*remote.Provider
	edge   *framework.Balancer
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
	e := framework.NewBalancer(t, nil)
	e.RunWith(t, certDir, "--allowed-addresses=::1", "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
	r := &remoteEdge{edge: e, config: remote.Config{URLs: []string{e.URL()}, CAFile: hosts.File, CertFile: server.CertFile, KeyFile: server.KeyFile}}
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
			r.edge.WaitListening(t)
			r.open(t)
			return r
		},
		Traffic: true, StrictChecks: true, SendExpect: true, Reports: true, Services: true, Standbys: true, ConnectionLimits: true, UDP: true,
	})
}
