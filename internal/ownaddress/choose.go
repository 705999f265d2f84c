package ownaddress

import (
	"cmp"
	"net/netip"
	"slices"
)

// localAddress is an address on one of the machine's interfaces.
type localAddress struct {
	prefix  netip.Prefix // the address itself, with the length of its subnet
	link    uint32
	created uint32 // in hundredths of a second since boot

	expires    bool // it has a lifetime, as DHCP and SLAAC give
	shortLived bool // at most maxFloatingLifetimeSeconds of the lifetime are left
	deprecated bool
	temporary  bool // an IPv6 privacy address
	skippedDAD bool // it was added without duplicate address detection
	isServer   bool // the server is on this machine, at this address
	remembered bool // it is from Tracker.Resume, and nothing but the IP is known
}

const maxFloatingLifetimeSeconds = 10

func (a localAddress) ip() netip.Addr { return a.prefix.Addr() }

func (a localAddress) transient() bool { return a.temporary || a.deprecated || a.shortLived }

// origin is a guess at where an address came from. A floating address is a virtual IP that can move
// to another machine, so it must not be registered. The kernel does not mark one, hence the
// guess. Lower values are more likely to be the machine's own.
type origin int

const (
	// dynamic is an address from DHCP or SLAAC.
	dynamic origin = iota
	static
	// floating is an address that looks like those that keepalived, kube-vip and similar tools add
	// by default.
	floating
)

func (a localAddress) origin() origin {
	switch {
	case a.remembered:
		return static
	case a.deprecated, a.shortLived, !a.expires && a.prefix.IsSingleIP():
		return floating
	case a.expires:
		return dynamic
	}
	return static
}

// choose returns the machine's own address. source is the address that the kernel sends from,
// which is not always right: the kernel prefers the IPv6 address that was added last, and that is
// often a floating one. inCertificate is the addresses in the machine's certificate.
func choose(source localAddress, all []localAddress, inCertificate []netip.Addr) localAddress {
	if source.ip().IsLoopback() && len(inCertificate) == 0 {
		return source
	}
	sameSubnet := func(a localAddress) bool { return a.prefix.Overlaps(source.prefix) }
	// The balancers may not reach another subnet, so consider one only if source looks floating. In
	// IPv4, a /32 that looks floating is often the machine's own, so there only a DHCP address may
	// replace it.
	mayLeaveSubnet := source.ip().IsGlobalUnicast() && (source.origin() == floating || source.skippedDAD)
	candidates := []localAddress{source}
	for _, a := range all {
		sameLink := a.link == source.link && a.ip().Is4() == source.ip().Is4() && a.ip().IsGlobalUnicast()
		// A VPN's subnet may lie inside the LAN's, so keep to the link that leads to the server.
		nearby := sameSubnet(a) && (sameLink || source.isServer)
		if slices.Contains(inCertificate, a.ip()) || nearby || mayLeaveSubnet && sameLink && (a.ip().Is6() || a.origin() == dynamic) {
			candidates = append(candidates, a)
		}
	}
	// On a tie MinFunc returns the first candidate, which is source.
	return slices.MinFunc(candidates, func(a, b localAddress) int {
		return cmp.Or(
			trueFirst(slices.Contains(inCertificate, a.ip()), slices.Contains(inCertificate, b.ip())),
			trueFirst(a.origin() != floating, b.origin() != floating),
			trueFirst(!a.transient(), !b.transient()),
			trueFirst(!a.skippedDAD, !b.skippedDAD),
			trueFirst(sameSubnet(a), sameSubnet(b)),
			cmp.Compare(a.origin(), b.origin()),
			cmp.Compare(a.created, b.created),
		)
	})
}

// trueFirst is a comparison function that sorts true before false.
func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// findAddress looks ip up in all. If it is missing, it returns false and ip as a /32 or /128.
func findAddress(all []localAddress, ip netip.Addr) (localAddress, bool) {
	if i := slices.IndexFunc(all, func(a localAddress) bool { return a.ip() == ip }); i >= 0 {
		return all[i], true
	}
	return localAddress{prefix: netip.PrefixFrom(ip, ip.BitLen())}, false
}
