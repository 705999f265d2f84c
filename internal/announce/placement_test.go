package announce

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func healthySurvey() *survey {
	s := &survey{links: map[int]link{}, others: map[netip.Addr]ownAddress{}, mayChangeAddresses: true, maySendPackets: true, arpIgnore: 1, arpAnnounce: 2}
	for i, l := range []struct {
		name      string
		flags     net.Flags
		arp       bool
		addresses []string
	}{
		{"lo", net.FlagLoopback | net.FlagRunning, false, []string{"127.0.0.1/8"}},
		{"spare0", 0, true, []string{"192.0.2.22/24", "198.51.100.1/24"}},
		{"eth0", net.FlagRunning, true, []string{"192.0.2.21/24", "192.0.2.99/32", "2001:db8::21/64", "fe80::1/64"}},
		{"eth1", net.FlagRunning, true, []string{"192.0.2.130/25"}},
		{"wg0", net.FlagRunning, false, []string{"10.9.0.1/24"}},
	} {
		s.links[i+1] = link{Interface: net.Interface{Index: i + 1, Name: l.name, Flags: l.flags}, speaksARP: l.arp}
		for _, text := range l.addresses {
			s.addOther(ownAddress{netip.MustParsePrefix(text), i + 1})
		}
	}
	return s
}

func TestPlace(t *testing.T) {
	const layer2, routed = v1alpha1.AnnounceLayer2, v1alpha1.AnnounceRouted
	for _, test := range []struct {
		name, address string
		mode          v1alpha1.AnnounceMode
		change        func(*survey)
		// link is empty if the address cannot be held.
		link, reason string
	}{
		{name: "a link that runs", address: "192.0.2.100", mode: layer2, link: "eth0"},
		{name: "the narrowest subnet", address: "192.0.2.200", mode: layer2, link: "eth1"},
		{name: "IPv6", address: "2001:db8::100", mode: layer2, link: "eth0"},
		{name: "IPv6 has no broadcast address", address: "2001:db8::ffff:ffff:ffff:ffff", mode: layer2, link: "eth0"},
		{name: "another subnet", address: "203.0.113.1", mode: layer2, reason: v1alpha1.ReasonNotOnSubnet},
		{name: "no link", address: "198.51.100.9", mode: layer2, reason: v1alpha1.ReasonLinkDown},
		{name: "a tunnel", address: "10.9.0.9", mode: layer2, reason: v1alpha1.ReasonCannotAnnounce},
		{name: "the network address", address: "192.0.2.0", mode: layer2, reason: v1alpha1.ReasonCannotAnnounce},
		{name: "the broadcast address", address: "192.0.2.255", mode: layer2, reason: v1alpha1.ReasonCannotAnnounce},
		{name: "the host's own", address: "192.0.2.21", mode: layer2, reason: v1alpha1.ReasonAddressInUse},
		{name: "keepalived's", address: "192.0.2.99", mode: routed, reason: v1alpha1.ReasonAddressInUse},
		{name: "no CAP_NET_ADMIN", address: "192.0.2.100", mode: routed, change: func(s *survey) { s.mayChangeAddresses = false }, reason: v1alpha1.ReasonMissingCapability},
		{name: "no CAP_NET_RAW", address: "192.0.2.100", mode: layer2, change: func(s *survey) { s.maySendPackets = false }, reason: v1alpha1.ReasonMissingCapability},
		{name: "Routed needs no CAP_NET_RAW", address: "203.0.113.1", mode: routed, change: func(s *survey) { s.maySendPackets = false }, link: "lo"},
		{name: "Routed would answer ARP", address: "192.0.2.100", mode: routed, change: func(s *survey) { s.arpIgnore = 0 }, reason: v1alpha1.ReasonCannotAnnounce},
		{name: "Routed off the subnet, with no sysctl", address: "203.0.113.1", mode: routed, change: func(s *survey) { s.arpAnnounce = 0 }, link: "lo", reason: v1alpha1.ReasonCannotAnnounce},
		{name: "Routed IPv6 needs no sysctl", address: "2001:db8::100", mode: routed, change: func(s *survey) { s.arpIgnore = 0 }, link: "lo"},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := healthySurvey()
			if test.change != nil {
				test.change(s)
			}
			got := s.place(netip.MustParseAddr(test.address), test.mode)
			if got.usable != (test.link != "") || got.usable && got.link.Name != test.link || got.reason != test.reason {
				t.Errorf("got %+v, want the link %q and the reason %q", got, test.link, test.reason)
			}
		})
	}
}

func TestNetworksLeaveOutLoopbackAndLinkLocal(t *testing.T) {
	var got []string
	for _, network := range healthySurvey().networks() {
		got = append(got, network.String())
	}
	slices.Sort(got)
	if want := []string{"10.9.0.1/24", "192.0.2.130/25", "192.0.2.21/24", "192.0.2.22/24", "192.0.2.99/32", "198.51.100.1/24", "2001:db8::21/64"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
