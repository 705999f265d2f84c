package balancer

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
)

func TestNextAddress(t *testing.T) {
	for _, c := range []struct{ name, current, local, source, want string }{
		{"a first start", "", "192.0.2.1/24", "192.0.2.1", "192.0.2.1"},
		{"a first start with no route", "", "192.0.2.1/24", "", "no route"},
		{"a reboot with no route yet", "192.0.2.1", "192.0.2.1/24", "", "192.0.2.1"},
		{"a new route", "192.0.2.1", "192.0.2.1/24 198.51.100.1/24", "198.51.100.1", "192.0.2.1"},
		{"a new address from DHCP", "192.0.2.1", "192.0.2.2/24", "192.0.2.2", "192.0.2.2"},
		{"the private network is down", "192.0.2.1", "198.51.100.1/24", "198.51.100.1", "on another network"},
		{"the addresses cannot be listed", "192.0.2.1", "", "192.0.2.1", "192.0.2.1"},
		{"before SLAAC", "", "fe80::1/64", "fe80::1", "link-local"},
	} {
		var local []netip.Prefix
		for text := range strings.FieldsSeq(c.local) {
			local = append(local, netip.MustParsePrefix(text))
		}
		current, _ := netip.ParseAddr(c.current)
		got, err := nextAddress(current, local, func() (netip.Addr, error) {
			if c.source == "" {
				return netip.Addr{}, errors.New("no route")
			}
			return netip.ParseAddr(c.source)
		})
		if err == nil && got.String() != c.want || err != nil && (got.IsValid() || !strings.Contains(err.Error(), c.want) || strings.HasPrefix(c.want, "192.")) {
			t.Errorf("%s: got %v, %v; want %s", c.name, got, err, c.want)
		}
	}
}
