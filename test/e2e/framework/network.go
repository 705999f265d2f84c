//go:build e2e

package framework

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Loopback is where everything listens unless it is given an address.
const Loopback = "127.0.0.1"

// Only this process allocates in its network namespace, so counters are enough to avoid conflicts.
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
// 2001:db8::/32 are left for tests to choose from, in packages that make no Segment.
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

// Host simulates another machine. It is a network namespace, joined to the tests' namespace by a veth pair. It
// can reach other Hosts and every non-loopback address of the tests.
type Host struct {
	// Address is the machine's own IP.
	Address string

	// gateway is the IP at the tests' end of the link.
	gateway   string
	link      string
	namespace *os.File
}

// NewHost makes a Host with an address in 203.0.113.0/24.
func NewHost(t testing.TB) *Host {
	t.Helper()
	requireIsolation(t)
	n := hosts.Add(1) % 64
	h := &Host{
		gateway: fmt.Sprintf("203.0.113.%d", 4*n+1),
		Address: fmt.Sprintf("203.0.113.%d", 4*n+2),
		link:    fmt.Sprintf("veth%d", n),
	}
	h.create(t)
	Must(t, ip("address", "add", h.gateway+"/30", "dev", h.link))
	Must(t, ip("link", "set", h.link, "up"))
	Must(t, h.ip("address", "add", h.Address+"/30", "dev", "eth0"))
	Must(t, h.ip("link", "set", "lo", "up"))
	Must(t, h.ip("link", "set", "eth0", "up"))
	Must(t, h.ip("route", "add", "default", "via", h.gateway))
	Must(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600))
	return h
}

// create makes the namespace, and the veth pair whose end in it is eth0.
func (h *Host) create(t testing.TB) {
	t.Helper()
	Must(t, onThrowawayThread(func() (err error) {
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
}

// unusedMAC belongs to no interface, so packets sent to it are silently dropped.
const unusedMAC = "02:00:00:00:00:01"

// Cut drops every packet to and from h. Senders get no error, as in a real partition. (Taking the link down
// would give them one.)
func (h *Host) Cut(t testing.TB) {
	t.Helper()
	Must(t, ip("neighbour", "replace", h.Address, "lladdr", unusedMAC, "dev", h.link, "nud", "permanent"))
	Must(t, h.ip("neighbour", "replace", h.gateway, "lladdr", unusedMAC, "dev", "eth0", "nud", "permanent"))
}

// Heal undoes Cut.
func (h *Host) Heal(t testing.TB) {
	t.Helper()
	Must(t, ip("neighbour", "del", h.Address, "dev", h.link))
	Must(t, h.ip("neighbour", "del", h.gateway, "dev", "eth0"))
}

// CutFrom drops only the packets between h and others. All of them stay reachable from everywhere else.
func (h *Host) CutFrom(t testing.TB, others ...*Host) (heal func()) {
	t.Helper()
	each := func(verb string) {
		for _, other := range others {
			for from, to := range map[*Host]*Host{h: other, other: h} {
				Must(t, from.ip("neighbour", verb, to.Address, "lladdr", unusedMAC, "dev", "eth0", "nud", "permanent"))
				Must(t, from.ip("route", verb, to.Address, "dev", "eth0"))
			}
		}
	}
	each("replace")
	return func() { each("del") }
}

// Do runs f in h's network namespace, or in the tests' own if h is nil. Sockets and processes that f creates
// stay in that namespace, but goroutines that it starts run outside it.
func (h *Host) Do(f func() error) error {
	return onThrowawayThread(func() error {
		if h != nil {
			if err := unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
				return err
			}
		}
		return f()
	})
}

// IP runs ip with these space-separated arguments on h, or with a nil h in the tests' own namespace, and
// returns its output.
func (h *Host) IP(t testing.TB, args string) string {
	t.Helper()
	out, err := Run(Command{Path: Tool(t, "ip", ""), Args: strings.Fields(args), Host: h}, "")
	Must(t, err)
	return out
}

// Sysctl changes a setting of h's network namespace, such as net.ipv4.ip_forward.
func (h *Host) Sysctl(t testing.TB, name, value string) {
	t.Helper()
	requireIsolation(t)
	if !strings.HasPrefix(name, "net.") {
		t.Fatalf("%s does not belong to a network namespace, and would change the machine", name)
	}
	Must(t, h.Do(func() error {
		return os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0o600)
	}))
}

// Dial opens a TCP connection from h.
func (h *Host) Dial(hostPort string, timeout time.Duration) (conn net.Conn, err error) {
	err = h.Do(func() (err error) {
		conn, err = net.DialTimeout("tcp", hostPort, timeout)
		return err
	})
	return conn, err
}

// Get is the package's Get from h, on a new connection. It gives up after a second if it cannot connect.
func (h *Host) Get(url string) (string, error) {
	dial := func(_ context.Context, _, address string) (net.Conn, error) { return h.Dial(address, time.Second) }
	return Get(&http.Client{Timeout: requestTimeout, Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}, url)
}

func (h *Host) ip(args ...string) error {
	return h.Do(func() error { return ip(args...) })
}

// onThrowawayThread runs f on a thread that ends with it, so f may change namespaces.
func onThrowawayThread(f func() error) error {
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
