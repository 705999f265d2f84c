//go:build e2e

package framework

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// Loopback is where everything listens unless it is given an address.
const Loopback = "127.0.0.1"

// The network namespace is ours alone, so counting is enough to avoid conflicts.
var ports, addresses, hosts atomic.Int32

// FreePort returns a port from 21000 up that no other call returns. It is below
// the ephemeral range, so it stays free while its listener restarts.
func FreePort() int {
	return 21000 + int(ports.Add(1))
}

// HostPort joins an address and a port.
func HostPort(address string, port int) string {
	return net.JoinHostPort(address, strconv.Itoa(port))
}

// AddAddress puts an IP on lo until the test ends. 192.0.2.0/24 and
// 2001:db8::/32 are left for tests to choose from.
func AddAddress(t testing.TB, address string) {
	t.Helper()
	requireIsolation(t)
	Must(t, ip("address", "add", address, "dev", "lo"))
	t.Cleanup(func() { _ = ip("address", "del", address, "dev", "lo") })
}

// NewAddress puts an unused IP of 198.51.100.0/24 on lo and returns it.
func NewAddress(t testing.TB) string {
	t.Helper()
	address := fmt.Sprintf("198.51.100.%d", addresses.Add(1)%254+1)
	AddAddress(t, address)
	return address
}

// Host is another network namespace, joined to that of the tests by a veth pair.
// It reaches other hosts and every non-loopback address of the tests.
type Host struct {
	// Address is the host's own IP.
	Address string

	// gateway is the IP at the tests' end of the link.
	gateway   string
	link      string
	namespace *os.File
}

// NewHost makes a host with an address in 203.0.113.0/24.
func NewHost(t testing.TB) *Host {
	t.Helper()
	requireIsolation(t)
	n := hosts.Add(1) % 64
	h := &Host{
		gateway: fmt.Sprintf("203.0.113.%d", 4*n+1),
		Address: fmt.Sprintf("203.0.113.%d", 4*n+2),
		link:    fmt.Sprintf("veth%d", n),
	}
	Must(t, onSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		h.namespace, err = os.Open("/proc/thread-self/ns/net")
		return err
	}))
	t.Cleanup(func() {
		_ = ip("link", "del", h.link)
		_ = h.namespace.Close()
	})
	Must(t, h.ip("link", "add", "name", "eth0", "type", "veth", "peer", "name", h.link, "netns", "1"))
	Must(t, ip("address", "add", h.gateway+"/30", "dev", h.link))
	Must(t, ip("link", "set", h.link, "up"))
	Must(t, h.ip("address", "add", h.Address+"/30", "dev", "eth0"))
	Must(t, h.ip("link", "set", "lo", "up"))
	Must(t, h.ip("link", "set", "eth0", "up"))
	Must(t, h.ip("route", "add", "default", "via", h.gateway))
	Must(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600))
	return h
}

// nobody is a link address that takes no packet.
const nobody = "02:00:00:00:00:01"

// Cut drops every packet to and from the host. As in a real partition, and unlike
// with a link that is down, senders get no error.
func (h *Host) Cut(t testing.TB) {
	t.Helper()
	Must(t, ip("neighbour", "replace", h.Address, "lladdr", nobody, "dev", h.link, "nud", "permanent"))
	Must(t, h.ip("neighbour", "replace", h.gateway, "lladdr", nobody, "dev", "eth0", "nud", "permanent"))
}

// Heal undoes Cut.
func (h *Host) Heal(t testing.TB) {
	t.Helper()
	Must(t, ip("neighbour", "del", h.Address, "dev", h.link))
	Must(t, h.ip("neighbour", "del", h.gateway, "dev", "eth0"))
}

// CutFrom is Cut between this host and the others alone. All else still reaches each.
func (h *Host) CutFrom(t testing.TB, others ...*Host) (heal func()) {
	t.Helper()
	each := func(verb string) {
		for _, other := range others {
			for from, to := range map[*Host]*Host{h: other, other: h} {
				Must(t, from.ip("neighbour", verb, to.Address, "lladdr", nobody, "dev", "eth0", "nud", "permanent"))
				Must(t, from.ip("route", verb, to.Address, "dev", "eth0"))
			}
		}
	}
	each("replace")
	return func() { each("del") }
}

// Do runs f on the host. Sockets and processes that f makes stay there; goroutines
// that it starts are not on the host. A nil host is the tests' own namespace.
func (h *Host) Do(f func() error) error {
	return onSpareThread(func() error {
		if h != nil {
			if err := unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
				return err
			}
		}
		return f()
	})
}

func (h *Host) ip(args ...string) error {
	return h.Do(func() error { return ip(args...) })
}

// onSpareThread runs f on a thread that ends with it, so f may change namespaces.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}

func ip(args ...string) error {
	program, err := requestTool(toolRequest{Name: "ip"})
	if err != nil {
		return err
	}
	if out, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %v: %w: %s", args, err, out)
	}
	return nil
}
