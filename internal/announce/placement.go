package announce

// This file decides, from what the kernel shows, where on this machine an address belongs, or why it cannot be held.

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// maxNetworks bounds a report. A Kubernetes Node can have an address for every Service.
const maxNetworks = 1024

// survey is the machine's network at one moment.
type survey struct {
	links map[int]link
	// ours has the addresses that a peer-balancer has added.
	ours map[netip.Addr]ourAddress
	// others has all other addresses, and subnets those of them that have neighbours.
	others  map[netip.Addr]ownAddress
	subnets []ownAddress

	mayChangeAddresses, maySendPackets bool
	// arpIgnore and arpAnnounce are the sysctls of those names under net.ipv4.conf.all.
	arpIgnore, arpAnnounce int
}

func (s *survey) addOther(a ownAddress) {
	if s.others[a.Addr()] = a; !a.IsSingleIP() && a.Addr().IsGlobalUnicast() {
		s.subnets = append(s.subnets, a)
	}
}

type link struct {
	net.Interface
	// speaksARP is false on a tunnel, for example.
	speaksARP bool
}

func (l *link) running() bool { return l.Flags&net.FlagRunning != 0 }

// ownAddress is an address of the machine, with the length of its subnet.
type ownAddress struct {
	netip.Prefix
	link int
}

type ourAddress struct {
	link int
	// left is what remains of its lifetime.
	left time.Duration
}

// problem is a reason of the API, and what to do about it.
type problem struct{ reason, message string }

func newProblem(reason, format string, args ...any) problem {
	return problem{reason, fmt.Sprintf(format, args...)}
}

// placement says where an address goes. It may have a problem and still be usable.
type placement struct {
	link   link
	usable bool
	// addedByOther means that another program has put it on a link that runs, so that its clients reach this host.
	addedByOther bool
	problem
}

func (p *placement) mac() (mac rule.MAC) {
	copy(mac[:], p.link.HardwareAddr)
	return mac
}

func unusable(reason, format string, args ...any) placement {
	return placement{problem: newProblem(reason, format, args...)}
}

func (s *survey) place(ip netip.Addr, mode v1alpha1.AnnounceMode) placement {
	if other, taken := s.others[ip]; taken {
		l := s.links[other.link]
		p := unusable(v1alpha1.ReasonAddressInUse, "another program has added %s to %s; it is taken over once that removes it", ip, l.Name)
		p.addedByOther = l.running()
		return p
	}
	if !s.mayChangeAddresses {
		return unusable(v1alpha1.ReasonMissingCapability, "peer-balancer needs CAP_NET_ADMIN to add addresses")
	}
	subnet, onLink := s.subnetOf(ip)
	if mode == v1alpha1.AnnounceRouted {
		return s.placeRouted(ip, onLink)
	}
	switch l := s.links[subnet.link]; {
	case !s.maySendPackets:
		return unusable(v1alpha1.ReasonMissingCapability, "peer-balancer needs CAP_NET_RAW to probe for addresses and announce them")
	case !onLink:
		return unusable(v1alpha1.ReasonNotOnSubnet, "no interface has an address in a subnet that contains %s; add one, or announce it as Routed", ip)
	case !l.speaksARP:
		return unusable(v1alpha1.ReasonCannotAnnounce, "%s is on the subnet of %s, which is not an Ethernet interface with ARP; announce it as Routed", ip, l.Name)
	case !l.running():
		return unusable(v1alpha1.ReasonLinkDown, "%s has no link", l.Name)
	case isReserved(ip, subnet.Prefix):
		return unusable(v1alpha1.ReasonCannotAnnounce, "%s is the network or broadcast address of %s", ip, subnet.Masked())
	default:
		return placement{link: l, usable: true}
	}
}

// placeRouted puts an address on the loopback interface. IPv6 then answers no neighbour for it, but IPv4 must be told not to.
func (s *survey) placeRouted(ip netip.Addr, onLink bool) (p placement) {
	for _, l := range s.links {
		if l.Flags&net.FlagLoopback != 0 {
			p.link, p.usable = l, true
		}
	}
	ignoresARP := s.arpIgnore == 1 || s.arpIgnore == 2
	if ip.Is4() && (!ignoresARP || s.arpAnnounce != 2) {
		p.problem = newProblem(v1alpha1.ReasonCannotAnnounce, "Routed needs the sysctls net.ipv4.conf.all.arp_ignore=1 and net.ipv4.conf.all.arp_announce=2")
		// Off the hosts' subnets nobody asks for the address, so to hold it does more good than harm.
		p.usable = !onLink
	}
	return p
}

// subnetOf returns the narrowest subnet that contains ip, on a link that runs if there is a choice.
func (s *survey) subnetOf(ip netip.Addr) (best ownAddress, found bool) {
	score := func(a ownAddress) int {
		if l := s.links[a.link]; l.running() {
			return 2*a.Bits() + 1
		}
		return 2 * a.Bits()
	}
	for _, subnet := range s.subnets {
		if subnet.Contains(ip) && (!found || score(subnet) > score(best)) {
			best, found = subnet, true
		}
	}
	return best, found
}

// isReserved tells whether ip is the first address of a subnet, or in IPv4 the last.
func isReserved(ip netip.Addr, subnet netip.Prefix) bool {
	return ip.BitLen()-subnet.Bits() > 1 && (!subnet.Contains(ip.Prev()) || ip.Is4() && !subnet.Contains(ip.Next()))
}

// networks returns the machine's own addresses in order, and those with a subnet first if there are too many.
func (s *survey) networks() []netip.Prefix {
	var withSubnet, single []netip.Prefix
	for ip, a := range s.others {
		switch {
		case !ip.IsGlobalUnicast():
		case a.IsSingleIP():
			single = append(single, a.Prefix)
		default:
			withSubnet = append(withSubnet, a.Prefix)
		}
	}
	slices.SortFunc(withSubnet, netip.Prefix.Compare)
	slices.SortFunc(single, netip.Prefix.Compare)
	all := slices.Concat(withSubnet, single)
	return all[:min(len(all), maxNetworks)]
}

func (s *survey) isLocal(ip netip.Addr) bool {
	_, other := s.others[ip]
	_, ours := s.ours[ip]
	return other || ours
}

func (s *survey) isOwnMAC(mac rule.MAC) bool {
	for _, l := range s.links {
		if slices.Equal(l.HardwareAddr, mac[:]) {
			return true
		}
	}
	return false
}
