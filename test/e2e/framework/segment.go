//go:build e2e

package framework

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// A segment's IPv4 subnet is a /27. Its first address is the gateway, machines follow, and the upper half is
// left for pools.
const (
	segmentBits = 27
	segmentSize = 1 << (32 - segmentBits)
	firstSpare  = segmentSize / 2
)

var (
	// freeSegments has the numbers of the parts of 192.0.2.0/24 that no test uses now.
	freeSegments = func() chan int {
		free := make(chan int, 256/segmentSize)
		for n := range cap(free) {
			free <- n
		}
		return free
	}()
	switchPorts atomic.Int32
)

// Segment is an Ethernet segment: a bridge with a part of 192.0.2.0/24 and one of 2001:db8::/32. The tests' own
// network namespace is on it, as the default gateway of its machines.
type Segment struct {
	Subnet4, Subnet6 netip.Prefix
	// Gateway and Gateway6 are the tests' own addresses on the segment. Servers and backends can listen there.
	Gateway, Gateway6 string

	bridge   string
	stations []*Station
	history  *addressHistory
}

// NewSegment makes a Segment that lasts until the test ends. Eight can exist at once, and a ninth waits.
func NewSegment(t testing.TB) *Segment {
	t.Helper()
	requireIsolation(t)
	n := <-freeSegments
	s := &Segment{
		Subnet4: netip.MustParsePrefix(fmt.Sprintf("192.0.2.%d/%d", n*segmentSize, segmentBits)),
		Subnet6: netip.MustParsePrefix(fmt.Sprintf("2001:db8:%d::/64", n+1)),
		bridge:  fmt.Sprint("br", n),
	}
	s.Gateway, s.Gateway6 = nth(s.Subnet4, 1).String(), nth(s.Subnet6, 1).String()
	t.Cleanup(func() {
		_ = ip("link", "del", s.bridge)
		_ = ip("link", "del", s.island())
		freeSegments <- n
	})
	// Without a MAC address of its own, a bridge takes one from a port and changes it as ports come and go.
	Must(t, ip("link", "add", s.bridge, "address", fmt.Sprintf("02:00:00:00:01:%02x", n), "up", "type", "bridge"))
	Must(t, ip("link", "add", s.island(), "up", "type", "bridge"))
	Must(t, ip("address", "add", fmt.Sprint(s.Gateway, "/", segmentBits), "dev", s.bridge))
	Must(t, ip("address", "add", s.Gateway6+"/64", "dev", s.bridge, "nodad"))
	(*Host)(nil).Sysctl(t, "net.ipv4.ip_forward", "1")
	// Otherwise the gateway would answer ARP on the island too, for any address of its namespace.
	(*Host)(nil).IP(t, "link set "+s.island()+" arp off")
	s.history = recordAddresses(t)
	return s
}

// island is the bridge of the machines that Partition has split off.
func (s *Segment) island() string { return s.bridge + "-island" }

// Spare4 returns the i-th of 15 addresses in Subnet4 that no machine has, counted from 0.
func (s *Segment) Spare4(i int) netip.Addr { return nth(s.Subnet4, firstSpare+i) }

// Spare6 is Spare4 for Subnet6.
func (s *Segment) Spare6(i int) netip.Addr { return nth(s.Subnet6, firstSpare+i) }

func nth(subnet netip.Prefix, n int) netip.Addr {
	address := subnet.Addr()
	for range n {
		address = address.Next()
	}
	return address
}

// Station is a Host whose eth0 is on a Segment.
type Station struct {
	*Host
	Name string
	// Address6 is its own IPv6 address.
	Address6 string
	MAC      string

	segment *Segment
	// own are the addresses that survive a loss of power.
	own []netip.Addr
}

// NewStation puts a machine with an address of each family on the segment.
func (s *Segment) NewStation(t testing.TB, name string) *Station {
	t.Helper()
	n := len(s.stations) + 2
	if n >= firstSpare {
		t.Fatalf("a segment has no room for %s", name)
	}
	port := switchPorts.Add(1)
	m := &Station{
		Host: &Host{Address: nth(s.Subnet4, n).String(), gateway: s.Gateway, link: fmt.Sprint("port", port)},
		Name: name, Address6: nth(s.Subnet6, n).String(), MAC: fmt.Sprintf("02:00:00:01:%02x:%02x", port>>8, port&0xff),
		segment: s,
	}
	m.create(t)
	s.stations = append(s.stations, m)
	// With ARP, a port that Cut has taken off the bridge would answer for the gateway.
	Must(t, ip("link", "set", m.link, "master", s.bridge, "arp", "off", "up"))
	s.history.follow(t, m)
	m.IP(t, "link set lo up")
	m.IP(t, "link set eth0 address "+m.MAC+" up")
	m.AddOwnAddress(t, netip.PrefixFrom(nth(s.Subnet4, n), s.Subnet4.Bits()))
	m.AddOwnAddress(t, netip.PrefixFrom(nth(s.Subnet6, n), s.Subnet6.Bits()))
	m.IP(t, "route add default via "+s.Gateway)
	m.IP(t, "route add default via "+s.Gateway6)
	return m
}

// AddOwnAddress gives eth0 another address that is part of the machine's configuration.
func (m *Station) AddOwnAddress(t testing.TB, address netip.Prefix) {
	t.Helper()
	args := fmt.Sprint("address add ", address, " dev eth0")
	if address.Addr().Is6() {
		args += " nodad"
	}
	m.IP(t, args)
	m.own = append(m.own, address.Addr())
}

// Cut drops every frame to and from the machine, whose link stays up. That is how the others see a machine
// that has crashed.
func (m *Station) Cut(t testing.TB) {
	t.Helper()
	Must(t, ip("link", "set", m.link, "nomaster"))
}

// Heal undoes Cut and Partition for this machine.
func (m *Station) Heal(t testing.TB) {
	t.Helper()
	Must(t, ip("link", "set", m.link, "master", m.segment.bridge))
}

// Partition splits these machines off. They reach each other, and neither the rest nor the gateway. They leave
// in the order given, and come back in the same order.
func (s *Segment) Partition(t testing.TB, stations ...*Station) (heal func()) {
	t.Helper()
	moveTo := func(bridge string) {
		t.Helper()
		// One process moves them all, so that little time passes in between.
		var batch strings.Builder
		for _, m := range stations {
			fmt.Fprintln(&batch, "link set", m.link, "master", bridge)
		}
		_, err := Run(Command{Path: Tool(t, "ip", ""), Args: []string{"-batch", "-"}}, batch.String())
		Must(t, err)
	}
	moveTo(s.island())
	return func() { moveTo(s.bridge) }
}

// Unplug takes the carrier from eth0, as pulling its cable would.
func (m *Station) Unplug(t testing.TB) (plugIn func()) {
	t.Helper()
	Must(t, ip("link", "set", m.link, "down"))
	return func() { Must(t, ip("link", "set", m.link, "up")) }
}

// DropInput has the machine's firewall drop the incoming packets that match an nftables expression, such as
// "udp dport 7443".
func (m *Station) DropInput(t testing.TB, match string) (allow func()) {
	t.Helper()
	nft := func(script string) {
		t.Helper()
		_, err := Run(Command{Path: Tool(t, "nft", ""), Args: []string{"-f", "-"}, Host: m.Host}, script)
		Must(t, err)
	}
	nft("table inet e2e {\nchain input {\ntype filter hook input priority 0\n" + match + " drop\n}\n}\n")
	return func() { nft("delete table inet e2e\n") }
}

// Forget removes what the kernel would forget in a reboot: its neighbours, and the addresses that programs
// have added.
func (m *Station) Forget(t testing.TB) {
	t.Helper()
	var batch strings.Builder
	for _, address := range m.Addresses(t) {
		if ip := address.Addr(); ip.IsGlobalUnicast() && !slices.Contains(m.own, ip) {
			fmt.Fprintf(&batch, "address del %s dev eth0\naddress del %[1]s dev lo\n", address)
		}
	}
	// Half of these fail, since an address is on one of the two, unless it has just expired.
	_, _ = Run(Command{Path: Tool(t, "ip", ""), Args: []string{"-force", "-batch", "-"}, Host: m.Host}, batch.String())
	m.IP(t, "neighbour flush dev eth0")
	// This dates the removals, so that they are before any time that the caller takes next.
	m.segment.Changes(t, netip.Addr{}, time.Now())
}

// Addresses returns the addresses on all of the machine's interfaces.
func (m *Station) Addresses(t testing.TB) (addresses []netip.Prefix) {
	t.Helper()
	var found []net.Addr
	Must(t, m.Do(func() (err error) {
		found, err = net.InterfaceAddrs()
		return err
	}))
	for _, address := range found {
		addresses = append(addresses, netip.MustParsePrefix(address.String()))
	}
	return addresses
}

// Has reports whether the machine has the address now.
func (m *Station) Has(t testing.TB, address netip.Addr) bool {
	t.Helper()
	return slices.ContainsFunc(m.Addresses(t), func(p netip.Prefix) bool { return p.Addr() == address })
}
