package ownaddress

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

// parseAddresses reads a list of addresses such as "192.0.2.1/24 expires", oldest first. The one
// marked "source" is the kernel's choice.
func parseAddresses(text string) (all []localAddress, source localAddress, inCertificate []netip.Addr) {
	for i, entry := range strings.Split(text, ",") {
		words := strings.Fields(entry)
		has := func(word string) bool { return slices.Contains(words, word) }
		a := localAddress{
			prefix: netip.MustParsePrefix(words[0]), created: uint32(i), expires: has("expires") || has("fleeting"), shortLived: has("fleeting"),
			deprecated: has("deprecated"), temporary: has("temporary"), skippedDAD: has("nodad"), isServer: has("server"),
		}
		if has("eth1") {
			a.link = 1
		}
		if has("source") {
			source = a
		}
		if has("certified") {
			inCertificate = append(inCertificate, a.ip())
		}
		all = append(all, a)
	}
	return all, source, inCertificate
}

func TestOwnAddressIsPreferredToAFloatingOne(t *testing.T) {
	for addresses, want := range map[string]string{
		"192.0.2.1/32 source":                                         "192.0.2.1",
		"2001:db8::1/64, ::1/128 source":                              "::1",
		"192.0.2.1/24 expires, 198.51.100.1/24 source":                "198.51.100.1",
		"192.0.2.1/32 source, 198.51.100.9/24":                        "192.0.2.1",
		"192.0.2.9/24, 192.0.2.1/32 expires source":                   "192.0.2.1",
		"192.0.2.9/24 source, 192.0.2.1/24 expires":                   "192.0.2.1",
		"192.0.2.9/32 fleeting source, 192.0.2.1/24":                  "192.0.2.1",
		"192.0.2.9/32 eth1 source, 192.0.2.1/24":                      "192.0.2.9",
		"192.0.2.1/24 expires, 192.0.2.9/24 eth1 source":              "192.0.2.9",
		"192.0.2.9/32 eth1 source server, 192.0.2.1/24":               "192.0.2.1",
		"192.0.2.1/24, 192.0.2.2/32 certified source":                 "192.0.2.2",
		"192.0.2.1/24 source, 198.51.100.1/24 eth1 certified":         "198.51.100.1",
		"2001:db8::1/64, 2001:db8::9/64 source":                       "2001:db8::1",
		"2001:db8::9/64 nodad, 2001:db8::1/64 source":                 "2001:db8::1",
		"2001:db8::1/64, 2001:db8:1::9/64 nodad source":               "2001:db8::1",
		"fe80::1/64, 2001:db8:1::9/128 source, 2001:db8::1/64":        "2001:db8::1",
		"2001:db8::9/64 source, 2001:db8::1/128 expires":              "2001:db8::1",
		"2001:db8::9/64 deprecated, 2001:db8::1/64 source":            "2001:db8::1",
		"2001:db8::7/64 expires temporary source, 2001:db8::1/64":     "2001:db8::1",
		"2001:db8:1::1/64 eth1, 192.0.2.1/24, 2001:db8::1/128 source": "2001:db8::1",
	} {
		all, source, inCertificate := parseAddresses(addresses)
		if got := choose(source, all, inCertificate).ip(); got.String() != want {
			t.Errorf("%s: got %s, want %s", addresses, got, want)
		}
	}
}

func TestAddressChangesOnlyToAnotherOfTheMachinesOwn(t *testing.T) {
	for name, test := range map[string]struct {
		steps []string
		want  string
	}{
		"new lease":                             {[]string{"192.0.2.1/24 expires source", "192.0.2.2/24 expires source"}, "192.0.2.2"},
		"from a lease to a static address":      {[]string{"192.0.2.1/24 expires source", "192.0.2.2/24 source"}, "192.0.2.2"},
		"static addresses overlap":              {[]string{"192.0.2.1/24 source, 192.0.2.2/24", "192.0.2.2/24 source"}, "192.0.2.2"},
		"only the route changes":                {[]string{"192.0.2.1/24 source", "192.0.2.1/24, 198.51.100.1/24 eth1 source"}, "192.0.2.1"},
		"new lease in another subnet":           {[]string{"192.0.2.1/24 expires source, 198.51.100.1/24 expires", "198.51.100.1/24 expires source"}, "198.51.100.1"},
		"static address in another subnet":      {[]string{"192.0.2.1/24 source", "198.51.100.1/24 source"}, "198.51.100.1"},
		"same subnet on a new link":             {[]string{"192.0.2.1/24 source", "192.0.2.2/24 eth1 source"}, "192.0.2.2"},
		"only another link is left":             {[]string{"192.0.2.1/24 source", "198.51.100.1/24 eth1 expires source"}, "192.0.2.1"},
		"only another subnet is left":           {[]string{"192.0.2.1/24 source, 198.51.100.1/24", "198.51.100.1/24 source"}, "192.0.2.1"},
		"only a floating /32 is left":           {[]string{"192.0.2.1/24 source", "192.0.2.9/32 source"}, "192.0.2.1"},
		"only a secondary is left":              {[]string{"192.0.2.1/24 expires source, 192.0.2.9/24", "192.0.2.9/24 source"}, "192.0.2.1"},
		"only link-local is left":               {[]string{"192.0.2.1/24 source", "169.254.0.1/16 source"}, "192.0.2.1"},
		"own address comes late":                {[]string{"2001:db8::9/128 source", "2001:db8::9/128 source, 2001:db8::1/64"}, "2001:db8::1"},
		"reboot before the route is there":      {[]string{"resume 192.0.2.1", "192.0.2.1/24"}, "192.0.2.1"},
		"reboot with a new lease":               {[]string{"resume 192.0.2.1", "192.0.2.2/24 expires source"}, "192.0.2.2"},
		"reboot with only another network":      {[]string{"resume 192.0.2.1", "198.51.100.1/24 source"}, "192.0.2.1"},
		"reboot with only a deprecated address": {[]string{"resume 2001:db8::1", "2001:db8::9/64 deprecated source"}, "2001:db8::1"},
		"reboot with a floating one as source":  {[]string{"resume 2001:db8::1", "2001:db8::2/64 expires, 2001:db8::9/64 nodad source"}, "2001:db8::2"},
		"own /32 changes after a reboot":        {[]string{"resume 192.0.2.1", "192.0.2.1/32 source", "192.0.2.2/32 source"}, "192.0.2.2"},
		"prefix is withdrawn": {
			[]string{"2001:db8::1/64 expires source", "2001:db8::1/64 expires deprecated, 2001:db8:1::1/64 expires source"}, "2001:db8:1::1",
		},
	} {
		var tracker Tracker
		for _, step := range test.steps {
			if ip, ok := strings.CutPrefix(step, "resume "); ok {
				tracker.Resume(netip.MustParseAddr(ip))
				continue
			}
			all, source, _ := parseAddresses(step)
			tracker.Source = func(context.Context) (netip.Addr, netip.Addr, error) { return source.ip(), netip.Addr{}, nil }
			err := tracker.update(t.Context(), all)
			if _, present := findAddress(all, tracker.current.ip()); present != (err == nil) {
				t.Errorf("%s: with %s, the address is %s and the error %v", name, step, tracker.current.ip(), err)
			}
		}
		if got := tracker.current.ip(); got.String() != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
