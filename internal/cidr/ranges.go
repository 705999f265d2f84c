package cidr

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"go4.org/netipx"
)

var errNotARange = errors.New("must be an IP such as 192.0.2.100, a range such as 192.0.2.100-192.0.2.120, " +
	"or a CIDR such as 192.0.2.96/28, with no zone or leading zeros")

// ParseRange reads an entry of an address pool: an IP, two joined by a hyphen, or a CIDR.
func ParseRange(text string) (netipx.IPRange, error) {
	if strings.Contains(text, "/") {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return netipx.IPRange{}, errNotARange
		}
		// To keepalived and ip, 192.0.2.100/24 is one address. Here it would give out the whole network.
		if prefix != prefix.Masked() {
			return netipx.IPRange{}, fmt.Errorf("is ambiguous: write %s for one address, or %s for the whole network", prefix.Addr(), prefix.Masked())
		}
		return netipx.RangeOfPrefix(prefix), nil
	}
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		last = first
	}
	from, fromErr := netip.ParseAddr(strings.TrimSpace(first))
	to, toErr := netip.ParseAddr(strings.TrimSpace(last))
	switch {
	case fromErr != nil || toErr != nil || from.Zone() != "" || to.Zone() != "":
		return netipx.IPRange{}, errNotARange
	case from.BitLen() != to.BitLen():
		return netipx.IPRange{}, errors.New("must begin and end in the same IP family")
	case to.Less(from):
		return netipx.IPRange{}, errors.New("must begin with its lower address")
	}
	return netipx.IPRangeFrom(from, to), nil
}

// SetOf returns all the addresses in a list of ranges. It skips an entry that ParseRange refuses.
func SetOf(entries []string) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	for _, entry := range entries {
		if r, err := ParseRange(entry); err == nil {
			builder.AddRange(r)
		}
	}
	return build(&builder)
}

// Without returns the addresses of set that are not in other.
func Without(set, other *netipx.IPSet) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	builder.AddSet(set)
	builder.RemoveSet(other)
	return build(&builder)
}

// FirstShared returns the lowest address that is in both sets, if there is one.
func FirstShared(a, b *netipx.IPSet) (netip.Addr, bool) {
	var builder netipx.IPSetBuilder
	builder.AddSet(a)
	builder.Intersect(b)
	if shared := build(&builder).Ranges(); len(shared) > 0 {
		return shared[0].From(), true
	}
	return netip.Addr{}, false
}

func build(builder *netipx.IPSetBuilder) *netipx.IPSet {
	set, _ := builder.IPSet() // It fails only after an invalid range.
	return set
}
