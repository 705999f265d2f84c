//go:build e2e

package framework_test

import (
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) { framework.Main(m) }

func TestFrameworkHasOnlyLoopback(t *testing.T) {
	interfaces, err := net.Interfaces()
	framework.Must(t, err)
	for _, device := range interfaces {
		if up := device.Flags&net.FlagUp != 0; up != (device.Name == "lo") {
			t.Errorf("%s: up is %v", device.Name, up)
		}
	}
}

func TestFrameworkCutsAndHealsHosts(t *testing.T) {
	a, b := framework.NewHost(t), framework.NewHost(t)
	backend := framework.StartBackend(t, "one", framework.NewAddress(t))
	var listener net.Listener
	framework.Must(t, b.Do(func() (err error) {
		listener, err = net.Listen("tcp", b.Address+":80")
		return err
	}))
	defer func() { _ = listener.Close() }()
	dialFromA := func(target string) error { return a.Do(func() error { return framework.Dial(target) }) }
	framework.Must(t, dialFromA(framework.HostPort(backend.Address, backend.Port)))
	framework.Must(t, dialFromA(b.Address+":80"))

	b.Cut(t)
	var timeout net.Error
	if err := dialFromA(b.Address + ":80"); !errors.As(err, &timeout) || !timeout.Timeout() {
		t.Errorf("dialling a host that is cut off: got %v, want a timeout", err)
	}
	b.Heal(t)
	framework.Must(t, dialFromA(b.Address+":80"))

	heal := a.CutFrom(t, b)
	if err := dialFromA(b.Address + ":80"); !errors.As(err, &timeout) || !timeout.Timeout() {
		t.Errorf("dialling across a cut between two hosts: got %v, want a timeout", err)
	}
	framework.Must(t, dialFromA(framework.HostPort(backend.Address, backend.Port)))
	framework.Must(t, framework.Dial(b.Address+":80"))
	heal()
	framework.Must(t, dialFromA(b.Address+":80"))
}

func TestFrameworkRestartsProcesses(t *testing.T) {
	p := framework.Start(t, framework.Command{Path: "sh", Args: []string{"-c", "uname -n; exit 3"}, Hostname: "one"})
	p.Wait(t)
	p.Hostname = "two"
	p.Start(t)
	if code, log := p.Wait(t), strings.Fields(p.Log()); code != 3 || strings.Join(log, " ") != "one two" {
		t.Errorf("exit code %d and log %q, want 3 and both hostnames", code, log)
	}
}
