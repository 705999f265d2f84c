//go:build e2e

package framework

import (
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

	host   *Host
	listen string
}

// NewBalancer plans a peer-balancer on a host, or with nil on loopback.
func NewBalancer(t testing.TB, host *Host) *Balancer {
	t.Helper()
	address := addressOf("", host)
	return &Balancer{Address: address, StateDir: TempDir(t), host: host, listen: HostPort(address, FreePort())}
}

// RemoteProvider returns a ProviderConfig whose default provider, "remote", uses the balancers.
func RemoteProvider(balancers ...*Balancer) string {
	var urls []string
	for _, b := range balancers {
		urls = append(urls, fmt.Sprintf("%q", "https://"+b.listen))
	}
	return "default: remote\nproviders:\n- {name: remote, remote: {urls: [" + strings.Join(urls, ", ") + "]}}\n"
}

// Run starts the balancer with a certificate from the server, and waits until it listens.
func (b *Balancer) Run(t testing.TB, server *Server, flags ...string) {
	t.Helper()
	name := "balancer-" + filepath.Base(b.StateDir)
	command := Command{Name: name, Path: Binary(t, "peer-balancer"), Host: b.host, Args: []string{
		"--bind-address=" + b.Address,
		"--listen=" + b.listen,
		"--state-dir=" + b.StateDir,
		"--cert-dir=" + server.Issue(t, "balancer", name, "--address="+b.Address),
	}}
	command.SetFlags(flags...)
	b.Process = Start(t, command)
	b.Await(t, name+" to listen", func() error { return Dial(b.listen) })
}
