package cidr

import (
	"net/netip"
	"testing"
)

func TestEverySpellingOfANetworkParsesAlike(t *testing.T) {
	for text, want := range map[string]netip.Prefix{
		"192.0.2.7/24":         netip.MustParsePrefix("192.0.2.0/24"),
		"::ffff:192.0.2.7/120": netip.MustParsePrefix("192.0.2.0/24"),
		"::ffff:0:0/96":        netip.MustParsePrefix("0.0.0.0/0"),
		"2001:DB8::1/32":       netip.MustParsePrefix("2001:db8::/32"),
		"::ffff:0:0/95":        {},
		"192.0.2.1":            {},
		"010.0.0.0/8":          {},
	} {
		if got, err := Parse(text); got != want || (err == nil) != want.IsValid() {
			t.Errorf("Parse(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"192.0.2.7/24", "::ffff:192.0.2.7/120", "::ffff:0:0/96", "::ffff:0:0/90", "2001:db8::1/0", "fe80::1%lo/64"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		prefix, err := Parse(text)
		if prefix.IsValid() != (err == nil) {
			t.Fatalf("got %v with the error %v", prefix, err)
		}
		if err != nil {
			return
		}
		if prefix != prefix.Masked() || prefix.Addr().Is4In6() {
			t.Errorf("%v is not canonical", prefix)
		}
		if written := netip.MustParsePrefix(text).Addr().Unmap(); !prefix.Contains(written) {
			t.Errorf("%v lacks %v", prefix, written)
		}
		if again, _ := Parse(prefix.String()); again != prefix {
			t.Errorf("%v parses to %v", prefix, again)
		}
	})
}
