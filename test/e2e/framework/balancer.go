//go:build e2e

package framework

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// Balancer is a peer-balancer process. It is set up in two steps, because the server needs its URL to start
// and it needs a certificate from the server: call NewBalancer, start the server, then call Run.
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

// NewBalancer picks the address and state directory of a peer-balancer, but does not start it. It will run on
// host, or on loopback if host is nil.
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

// At returns the address at which clients reach a binding's port on this balancer host.
func (b *Balancer) At(port int) string { return HostPort(b.Address, port) }

// URL is where the server's remote provider calls this peer-balancer.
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

// WaitListening waits until peer-balancer accepts connections at URL. Call it after a restart.
func (b *Balancer) WaitListening(t testing.TB) {
	t.Helper()
	b.Await(t, b.Name+" to listen", func() error { return Dial(b.listen) })
}

func (b *Balancer) name() string { return "balancer-" + filepath.Base(b.StateDir) }
