package validation

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
)

// maxAddressLength is more than the longest spelling of a CIDR needs.
const maxAddressLength = 64

var broadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// parseIP returns the canonical form of an address. net/netip refuses the
// spellings that programs disagree on, such as 010.0.0.1 and 127.1.
func parseIP(value string, path *field.Path) (netip.Addr, *field.Error) {
	if len(value) > maxAddressLength {
		return netip.Addr{}, field.TooLong(path, "", maxAddressLength)
	}
	addr, err := netip.ParseAddr(value)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, field.Invalid(path, value,
			"must be an IP address such as 192.0.2.1 or 2001:db8::1, with no port, zone, brackets or leading zeros")
	}
	return addr.Unmap(), nil
}

// parseCIDR returns the canonical form of a range.
func parseCIDR(value string, path *field.Path) (netip.Prefix, *field.Error) {
	if len(value) > maxAddressLength {
		return netip.Prefix{}, field.TooLong(path, "", maxAddressLength)
	}
	prefix, err := cidr.Parse(value)
	if errors.Is(err, cidr.ErrPartlyMapped) {
		return netip.Prefix{}, field.Invalid(path, value, err.Error())
	}
	if err != nil {
		return netip.Prefix{}, field.Invalid(path, value,
			"must be a CIDR such as 192.0.2.0/24, 192.0.2.1/32 or 2001:db8::/64, with no leading zeros")
	}
	return prefix, nil
}

// parseUnicastIP is parseIP, but refuses addresses that cannot be those of a single server.
func parseUnicastIP(value string, path *field.Path) (netip.Addr, *field.Error) {
	addr, err := parseIP(value, path)
	if err != nil {
		return addr, err
	}
	var kind string
	switch {
	case addr.IsUnspecified():
		kind = "unspecified"
	case addr.IsMulticast():
		kind = "multicast"
	case addr.IsLinkLocalUnicast():
		kind = "link-local"
	case addr == broadcast:
		kind = "broadcast"
	default:
		return addr, nil
	}
	return netip.Addr{}, field.Invalid(path, value, fmt.Sprintf("must be the unicast address of a server, not %s", kind))
}

// peerAddresses checks only new addresses against the allow list, so that existing peers can still
// be drained and relabelled after the list is narrowed.
func peerAddresses(values, old []string, allowed []netip.Prefix, path *field.Path) field.ErrorList {
	if len(values) == 0 {
		return field.ErrorList{field.Required(path, "give one IP address, or one of each family")}
	}
	var previous netip.Addr
	return each(values, 2, path, func(value string, path *field.Path) field.ErrorList {
		addr, err := parseUnicastIP(value, path)
		if err != nil {
			return field.ErrorList{err}
		}
		if previous.BitLen() == addr.BitLen() {
			return field.ErrorList{field.Invalid(path, value, "must be of the other family: a peer has at most one IPv4 and one IPv6 address")}
		}
		previous = addr
		unchanged := slices.ContainsFunc(old, func(value string) bool {
			was, err := parseIP(value, path)
			return err == nil && was == addr
		})
		if problem := allowListProblem(addr, allowed); problem != "" && !unchanged {
			return field.ErrorList{field.Invalid(path, value, problem)}
		}
		return nil
	})
}

// allowListProblem says why --allowed-peer-cidrs refuses addr, or returns "" if it does not.
func allowListProblem(addr netip.Addr, allowed []netip.Prefix) string {
	if len(allowed) == 0 && !addr.IsLoopback() {
		return ""
	}
	names := make([]string, len(allowed))
	for i, prefix := range allowed {
		// Loopback must be allowed explicitly. A wider network that contains it, such as 0.0.0.0/0,
		// does not count.
		if prefix.Contains(addr) && (!addr.IsLoopback() || prefix.Addr().IsLoopback()) {
			return ""
		}
		names[i] = prefix.String()
	}
	if addr.IsLoopback() {
		return "must not be a loopback address, unless the server's --allowed-peer-cidrs lists it"
	}
	return "must be within the server's --allowed-peer-cidrs: " + strings.Join(names, ", ")
}

func listenAddresses(values []string, path *field.Path) field.ErrorList {
	var seen []netip.Addr
	return each(values, 8, path, func(value string, path *field.Path) field.ErrorList {
		addr, err := parseUnicastIP(value, path)
		if err != nil {
			return field.ErrorList{err}
		}
		if slices.Contains(seen, addr) {
			return field.ErrorList{field.Duplicate(path, value)}
		}
		seen = append(seen, addr)
		return nil
	})
}

func sourceRange(value string, path *field.Path) field.ErrorList {
	if _, err := parseCIDR(value, path); err != nil {
		return field.ErrorList{err}
	}
	return nil
}
