//go:build e2e

package framework

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// Balancer is a peer-balancer. It has a URL before it runs, because the server needs
// that to start, and the balancer needs a certificate from the server.
type Balancer struct {
	// Process is nil until Run.
	*Process
	// Address is where its balancers listen.
	Address  string
	StateDir string
	HAProxy  HAProxy
	// Program is what Run starts. It defaults to bin/peer-balancer.
	Program string

	host   *Host
	listen string
}

// NewBalancer plans a peer-balancer on a host, or with nil on loopback.
func NewBalancer(t testing.TB, host *Host) *Balancer {
	t.Helper()
	return newBalancer(t, addressOf("", host), host)
}

// NewBalancerAt is NewBalancer on another IP of the tests' own network namespace, such as 127.0.0.2.
func NewBalancerAt(t testing.TB, address string) *Balancer {
	t.Helper()
	return newBalancer(t, address, nil)
}

func newBalancer(t testing.TB, address string, host *Host) *Balancer {
	t.Helper()
	b := &Balancer{Address: address, StateDir: TempDir(t), host: host}
	b.HAProxy, b.listen = HAProxyIn(t, filepath.Join(b.StateDir, "haproxy")), b.At(FreePort())
	return b
}

// At returns the address of one of its balancers' ports.
func (b *Balancer) At(port int) string { return HostPort(b.Address, port) }

// URL is where it takes the calls of a remote provider.
func (b *Balancer) URL() string { return "https://" + b.listen }

// RemoteProvider returns a ProviderConfig whose default provider, "remote", uses the balancers.
func RemoteProvider(balancers ...*Balancer) string {
	var urls []string
	for _, b := range balancers {
		urls = append(urls, fmt.Sprintf("%q", b.URL()))
	}
	return "default: remote\nproviders:\n- {name: remote, remote: {urls: [" + strings.Join(urls, ", ") + "]}}\n"
}

// Run starts the balancer with a certificate from the server, and waits until it listens.
func (b *Balancer) Run(t testing.TB, server *Server, flags ...string) {
	t.Helper()
	b.RunWith(t, server.Issue(t, "balancer", b.name(), "--address="+b.Address), flags...)
}

// RunWith is Run with the certificates in a directory.
func (b *Balancer) RunWith(t testing.TB, certDir string, flags ...string) {
	t.Helper()
	command := Command{Name: b.name(), Path: cmp.Or(b.Program, Binary(t, "peer-balancer")), Host: b.host, Args: []string{
		"--bind-address=" + b.Address,
		"--listen=" + b.listen,
		"--state-dir=" + b.StateDir,
		"--cert-dir=" + certDir,
	}}
	command.SetFlags(flags...)
	b.Process = Start(t, command)
	b.WaitListening(t)
}

// WaitListening waits until it takes calls. Call it after a restart.
func (b *Balancer) WaitListening(t testing.TB) {
	t.Helper()
	b.Await(t, b.Name+" to listen", func() error { return Dial(b.listen) })
}

func (b *Balancer) name() string { return "balancer-" + filepath.Base(b.StateDir) }
