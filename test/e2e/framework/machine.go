//go:build e2e

package framework

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// ServicePort is where the agent of a Machine says that its service listens.
const ServicePort = 8080

// Machine is a peer or a balancer host that joins a Site with the command that Invite has printed.
type Machine struct {
	// Process is nil until Run.
	*Process
	// Name is the hostname, and so the name that it joins with.
	Name string
	// Namespace is where its PeerEndpoint is. Run sets it to the token's.
	Namespace string
	Host      *Host
	StateDir  string
}

// NewMachine makes a Machine with an empty state directory.
func NewMachine(t testing.TB, name string, host *Host) *Machine {
	t.Helper()
	return &Machine{Name: name, Host: host, StateDir: TempDir(t)}
}

// JoinCommand turns a line that Invite has printed into a command for this machine. It adds the state
// directory, an agent's --port, where HAProxy is, and then the flags, each as --name=value.
func (m *Machine) JoinCommand(t testing.TB, printed string, flags ...string) Command {
	t.Helper()
	words := strings.Fields(printed)
	if len(words) != 3 || words[1] != "--join" {
		t.Fatalf("%q is not a command to join", printed)
	}
	command := Command{
		Name: m.Name, Hostname: m.Name, Host: m.Host, Path: Binary(t, words[0]),
		Args: []string{"--join=" + words[2], "--state-dir=" + m.StateDir},
	}
	if words[0] == "peer-agent" {
		// The default lease of 2 s could lapse on a busy machine.
		command.SetFlags(fmt.Sprint("--port=http=", ServicePort), "--lease-duration=10s")
	} else {
		command.Env = []string{"PATH=" + filepath.Dir(Tool(t, "haproxy", ""))}
		HAProxyIn(t, string(m.HAProxy()))
	}
	command.SetFlags(flags...)
	return command
}

// Run starts what JoinCommand returns, and does not wait for the machine to join.
func (m *Machine) Run(t testing.TB, printed string, flags ...string) *Machine {
	t.Helper()
	m.Process = Start(t, m.JoinCommand(t, printed, flags...))
	// A token starts with pa1.ROLE.NAMESPACE, unless the test has damaged it.
	if parts := strings.Split(TokenIn(printed), "."); len(parts) > 2 {
		m.Namespace = parts[2]
	}
	return m
}

// RestartWith restarts the machine's program with the token in another printed command.
func (m *Machine) RestartWith(t testing.TB, printed string) {
	t.Helper()
	m.SetFlags("--join=" + TokenIn(printed))
	m.Restart(t)
}

// HAProxy is that of a balancer host.
func (m *Machine) HAProxy() HAProxy { return HAProxy(filepath.Join(m.StateDir, "haproxy")) }

// URL is where clients reach a port of this machine.
func (m *Machine) URL(port int) string { return "http://" + HostPort(m.Host.Address, port) }

// AwaitLog waits until the machine's program has logged all these parts. The program may have ended.
func (m *Machine) AwaitLog(t testing.TB, parts ...string) {
	t.Helper()
	Eventually(t, "the log of "+m.Name, func() error { return HasText(m.Log(), parts...) })
}
