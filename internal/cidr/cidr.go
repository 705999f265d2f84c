// Package cidr puts networks into the canonical form in which they are compared: host bits are
// cleared, and an IPv4-mapped network is written as IPv4.
package cidr

import (
	"errors"
	"net/netip"
)

// mappedBits is the length of ::ffff:0:0/96, the prefix of IPv4-mapped addresses.
const mappedBits = 96

// ErrPartlyMapped refuses a network that could be meant as IPv4 or as IPv6.
var ErrPartlyMapped = errors.New("mixes an IPv4-mapped address with a length under 96: write it as an IPv4 CIDR")

// Parse returns the canonical form of a network. With an error it returns the
// zero Prefix, which contains no address.
func Parse(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return netip.Prefix{}, err
	}
	if prefix.Addr().Is4In6() && prefix.Bits() < mappedBits {
		return netip.Prefix{}, ErrPartlyMapped
	}
	return Canonical(prefix), nil
}

// Canonical masks a network, and unmaps it if it is wholly IPv4.
func Canonical(prefix netip.Prefix) netip.Prefix {
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	return prefix.Masked()
}

// Any returns an allow list that admits every peer address. It names the loopback networks too,
// because validation does not take 0.0.0.0/0 or ::/0 to allow them.
func Any() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0"),
		netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128"),
	}
}
