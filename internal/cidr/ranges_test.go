package cidr

import (
	"fmt"
	"strings"
	"testing"
)

func TestAPoolEntryIsAnIPARangeOrACIDR(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.7":               "192.0.2.7-192.0.2.7",
		"192.0.2.7-192.0.3.1":     "192.0.2.7-192.0.3.1",
		"192.0.2.7 - 192.0.2.9":   "192.0.2.7-192.0.2.9",
		"192.0.2.96/28":           "192.0.2.96-192.0.2.111",
		"2001:DB8::100/124":       "2001:db8::100-2001:db8::10f",
		"192.0.2.100/24":          "write 192.0.2.100 for one address, or 192.0.2.0/24 for the whole network",
		"192.0.2.9-192.0.2.7":     "lower address",
		"192.0.2.7-2001:db8::1":   "same IP family",
		"192.0.2.100-120":         "must be an IP",
		"192.0.2.07":              "must be an IP",
		"2001:db8::1%eth0":        "must be an IP",
		"192.0.2.0/33":            "must be an IP",
		"192.0.2.1-192.0.2.2-1.1": "must be an IP",
		"":                        "must be an IP",
	} {
		if r, err := ParseRange(text); r.IsValid() != (err == nil) || !strings.Contains(fmt.Sprint(r, err), want) {
			t.Errorf("ParseRange(%q) = %v, %v; want %q", text, r, err, want)
		}
	}
}

func FuzzParseRange(f *testing.F) {
	for _, seed := range []string{"192.0.2.7", "192.0.2.7 - 192.0.2.9", "2001:db8::/64", "::ffff:192.0.2.0/120", "fe80::1%a-b", "0.0.0.0/0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		r, err := ParseRange(text)
		if r.IsValid() != (err == nil) {
			t.Fatalf("ParseRange(%q) = %v, %v", text, r, err)
		}
		if again, _ := ParseRange(r.String()); again != r {
			t.Errorf("%q is read as %v, and that as %v", text, r, again)
		}
		if err == nil && !SetOf([]string{text}).ContainsRange(r) {
			t.Errorf("the set of %q lacks %v", text, r)
		}
	})
}
