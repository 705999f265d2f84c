package validation

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

type (
	peerSpec = peering.PeerEndpointSpec
	lbSpec   = peering.LBBindingSpec
)

func validPeer() *peering.PeerEndpoint {
	return &peering.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Name: "a", Namespace: "n"}, Spec: peerSpec{
		Addresses: []string{"192.0.2.1"},
		Ports:     []peering.PeerPort{{Name: "pg", Port: 5432, Protocol: peering.ProtocolTCP}},
	}}
}

func validBinding() *peering.LBBinding {
	return &peering.LBBinding{ObjectMeta: metav1.ObjectMeta{Name: "a", Namespace: "n"}, Spec: lbSpec{
		Provider: "proxy", PeerSelector: &metav1.LabelSelector{},
		Ports:          []peering.BindingPort{{Port: 80, Protocol: peering.ProtocolTCP}},
		OnLivenessLoss: peering.LivenessLossKeepBackends, DeletionPolicy: peering.DeletionPolicyDelete,
	}}
}

// expect wants no error if want is empty, and otherwise just one, which has that text.
func expect(t *testing.T, errs field.ErrorList, want string) {
	t.Helper()
	if want == "" && len(errs) > 0 || want != "" && (len(errs) != 1 || !strings.Contains(errs[0].Error(), want)) {
		t.Errorf("got %v, want %q", errs, want)
	}
}

func TestPeerAddresses(t *testing.T) {
	for _, test := range []struct{ addresses, allowed, want string }{
		{"192.0.2.1 2001:DB8::0:1", "", ""},
		{"::ffff:192.0.2.1", "192.0.2.0/24", ""},
		{"", "", "give one IP address"},
		{"192.0.2.1 ::ffff:192.0.2.2", "", "other family"},
		{"192.0.2.1 2001:db8::1 192.0.2.2", "", "at most 2"},
		{"192.000.2.1", "", "leading zeros"},
		{"192.0.2.1:80", "", "no port"},
		{"db.example.com", "", "must be an IP address"},
		{"2001:db8::1%eth0", "", "zone"},
		{"0.0.0.0", "0.0.0.0/0", "unspecified"},
		{"::ffff:0.0.0.0", "", "unspecified"},
		{"ff02::1", "", "multicast"},
		{"169.254.1.1", "169.254.0.0/16", "link-local"},
		{"::ffff:169.254.1.1", "", "link-local"},
		{"127.0.0.1", "", "loopback"},
		{"::ffff:127.0.0.1", "", "loopback"},
		{"127.0.0.1", "0.0.0.0/0", "loopback"},
		{"127.0.0.1", "127.0.0.0/8", ""},
		{"192.0.2.1", "198.51.100.0/24", "198.51.100.0/24"},
	} {
		t.Run(test.addresses+" in "+test.allowed, func(t *testing.T) {
			peer := validPeer()
			peer.Spec.Addresses = strings.Fields(test.addresses)
			var allowed []netip.Prefix
			if test.allowed != "" {
				allowed = append(allowed, netip.MustParsePrefix(test.allowed))
			}
			expect(t, ValidatePeerEndpoint(peer, PeerEndpointOptions{AllowedCIDRs: allowed}), test.want)
		})
	}
}

func TestANarrowedAllowListStillAcceptsUnchangedAddresses(t *testing.T) {
	options := PeerEndpointOptions{AllowedCIDRs: []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}}
	peer := validPeer()
	peer.Spec.Addresses, peer.Spec.Drain = []string{"::ffff:192.0.2.1"}, true
	expect(t, ValidatePeerEndpointUpdate(peer, validPeer(), options), "")
	peer.Spec.Addresses = []string{"192.0.2.2"}
	expect(t, ValidatePeerEndpointUpdate(peer, validPeer(), options), "--allowed-peer-cidrs")
}

func TestPeerSpec(t *testing.T) {
	httpProbe := func(action peering.HTTPGetAction) func(*peerSpec) {
		return func(s *peerSpec) { s.Probe = &peering.Probe{HTTPGet: &action} }
	}
	tcpProbe := func(action peering.TCPSocketAction) func(*peerSpec) {
		return func(s *peerSpec) { s.Probe = &peering.Probe{TCPSocket: &action} }
	}
	for name, test := range map[string]struct {
		change func(*peerSpec)
		want   string
	}{
		"a lone port with no name": {func(s *peerSpec) { s.Ports[0].Name = "" }, ""},
		"a second with no name": {func(s *peerSpec) {
			s.Ports = append(s.Ports, peering.PeerPort{Port: 1, Protocol: peering.ProtocolTCP})
		}, "spec.ports[1].name: Required"},
		"a name twice":        {func(s *peerSpec) { s.Ports = append(s.Ports, s.Ports[0]) }, "Duplicate"},
		"too many ports":      {func(s *peerSpec) { s.Ports = make([]peering.PeerPort, 33) }, "at most 32"},
		"port 65536":          {func(s *peerSpec) { s.Ports[0].Port = 65536 }, "between 1 and 65535"},
		"lower-case protocol": {func(s *peerSpec) { s.Ports[0].Protocol = "tcp" }, `"TCP"`},
		"weight 0":            {func(s *peerSpec) { s.Weight = new(int32(0)) }, ""},
		"weight 257":          {func(s *peerSpec) { s.Weight = new(int32(257)) }, "between 0 and 256"},
		"a lease of 1 s":      {func(s *peerSpec) { s.Lease = &peering.LeasePolicy{DurationSeconds: 1} }, "between 2 and 3600"},
		"terminal escapes":    {func(s *peerSpec) { s.Version = "1\x1b[2J" }, "printable"},
		"a huge provider ID":  {func(s *peerSpec) { s.ProviderID = strings.Repeat("x", 1<<20) }, "at most 512"},
		"an empty probe":      {func(s *peerSpec) { s.Probe = &peering.Probe{} }, ""},
		"a probe and no port": {func(s *peerSpec) { s.Probe, s.Ports = &peering.Probe{}, nil }, "no spec.ports"},
		"two kinds of probe": {func(s *peerSpec) {
			s.Probe = &peering.Probe{GRPC: &peering.GRPCAction{}, TCPSocket: &peering.TCPSocketAction{}}
		}, "at most one"},
		"a probe of an unknown port": {httpProbe(peering.HTTPGetAction{Port: new(intstr.FromString("web"))}), "one of spec.ports"},
		"a line break in the path":   {httpProbe(peering.HTTPGetAction{Path: "/\r\nHost: x"}), "printable"},
		"a URL for a path":           {httpProbe(peering.HTTPGetAction{Path: "http://example.com/"}), "start with /"},
		"a server name without TLS":  {httpProbe(peering.HTTPGetAction{ServerName: "db"}), "needs scheme HTTPS"},
		"a bundle that is not PEM":   {httpProbe(peering.HTTPGetAction{Scheme: peering.URISchemeHTTPS, CABundle: []byte("x")}), "PEM"},
		"a probe that sends":         {tcpProbe(peering.TCPSocketAction{Send: "PING"}), "spec.probe.tcpSocket.send: Forbidden"},
		"a probe that sends hex":     {tcpProbe(peering.TCPSocketAction{SendHex: "00"}), "spec.probe.tcpSocket.sendHex: Forbidden"},
		"a probe that expects":       {tcpProbe(peering.TCPSocketAction{Expect: "+PONG"}), "spec.probe.tcpSocket.expect: Forbidden"},
	} {
		t.Run(name, func(t *testing.T) {
			peer := validPeer()
			test.change(&peer.Spec)
			expect(t, ValidatePeerEndpoint(peer, PeerEndpointOptions{}), test.want)
		})
	}
}

func TestBindingSpec(t *testing.T) {
	target := func(port string) func(*lbSpec) {
		return func(s *lbSpec) { s.Ports[0].TargetPort = new(intstr.FromString(port)) }
	}
	for name, test := range map[string]struct {
		change func(*lbSpec)
		want   string
	}{
		"no selector":     {func(s *lbSpec) { s.PeerSelector = nil }, "{} selects everything"},
		"both selectors":  {func(s *lbSpec) { s.NodeSelector = s.PeerSelector }, "together"},
		"no provider":     {func(s *lbSpec) { s.Provider = "" }, "no default provider"},
		"no ports":        {func(s *lbSpec) { s.Ports = nil }, "at least one port"},
		"a quoted target": {target("8080"), ""},
		"a quoted 0":      {target("0"), "between 1 and 65535"},
		"a named target":  {target("pg"), ""},
		"a listener twice": {func(s *lbSpec) {
			s.Ports = []peering.BindingPort{{Name: "a", Port: 80, Protocol: "TCP"}, {Name: "b", Port: 80, Protocol: "TCP"}}
		}, `Duplicate value: "80/TCP"`},
		"one address spelt twice": {func(s *lbSpec) { s.Addresses = []string{"192.0.2.1", "::ffff:192.0.2.1"} }, "Duplicate"},
		"a bare IP for a range":   {func(s *lbSpec) { s.SourceRanges = []string{"192.0.2.1"} }, "192.0.2.1/32"},
		"an ambiguous range":      {func(s *lbSpec) { s.SourceRanges = []string{"::ffff:192.0.2.0/24"} }, "IPv4 CIDR"},
		"too many ranges":         {func(s *lbSpec) { s.SourceRanges = make([]string, 257) }, "at most 256"},
		"an unknown algorithm":    {func(s *lbSpec) { s.Algorithm = "leastconn" }, "LeastConnections"},
		"a negative drain":        {func(s *lbSpec) { s.DrainTimeoutSeconds = new(int32(-1)) }, "between 0 and 86400"},
		"huge parameters":         {func(s *lbSpec) { s.Parameters = map[string]string{"a": strings.Repeat("x", 1<<18)} }, "Too long"},
		"trust in no check":       {func(s *lbSpec) { s.OnLivenessLoss = peering.LivenessLossTrustHealthCheck }, "spec.healthCheck: Required"},
		"trust in a check": {func(s *lbSpec) {
			s.OnLivenessLoss, s.HealthCheck = peering.LivenessLossTrustHealthCheck, &peering.Probe{}
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			binding := validBinding()
			test.change(&binding.Spec)
			expect(t, ValidateLBBinding(binding), test.want)
		})
	}
}

func TestHealthCheckExchange(t *testing.T) {
	type exchange = peering.TCPSocketAction
	for name, test := range map[string]struct {
		action exchange
		want   string
	}{
		"lines of text":      {exchange{Send: "PING\r\n", Expect: "+PONG\r\n"}, ""},
		"only a greeting":    {exchange{Expect: "220 "}, ""},
		"the longest text":   {exchange{Send: strings.Repeat("é", 512), Expect: strings.Repeat("x", 1024)}, ""},
		"the longest hex":    {exchange{SendHex: strings.Repeat("fF", 1024)}, ""},
		"too much to send":   {exchange{Send: strings.Repeat("é", 513)}, "send: Too long"},
		"too much to expect": {exchange{Expect: strings.Repeat("x", 1025)}, "expect: Too long"},
		"too much hex":       {exchange{SendHex: strings.Repeat("00", 1025)}, "at most 2048"},
		"text and hex":       {exchange{Send: "a", SendHex: "61"}, "together"},
		"half a byte":        {exchange{SendHex: "0d0"}, "two hexadecimal digits"},
		"hex with a prefix":  {exchange{SendHex: "0x0d"}, "two hexadecimal digits"},
		"binary in the text": {exchange{Send: "\xff"}, "UTF-8"},
	} {
		t.Run(name, func(t *testing.T) {
			binding := validBinding()
			binding.Spec.HealthCheck = &peering.Probe{TCPSocket: &test.action}
			expect(t, ValidateLBBinding(binding), test.want)
		})
	}
}

func TestBackendCountsAreNotNegative(t *testing.T) {
	binding := validBinding()
	binding.Status.Backends = &peering.BackendCounts{Failing: -1}
	expect(t, ValidateLBBindingStatusUpdate(binding, nil), "status.backends.failing")
}

func TestAFlappingPeersDelayIsBounded(t *testing.T) {
	for mark, want := range map[peering.FlappingStatus]string{
		{DelaySeconds: 30, EndTime: metav1.Unix(1, 0)}: "",
		{DelaySeconds: 31, EndTime: metav1.Unix(1, 0)}: "status.flapping.delaySeconds",
		{EndTime: metav1.Unix(1, 0)}:                   "status.flapping.delaySeconds",
		{DelaySeconds: 1}:                              "status.flapping.endTime",
	} {
		peer := validPeer()
		peer.Status.Flapping = &mark
		expect(t, ValidatePeerEndpointStatusUpdate(peer, nil), want)
	}
}

func TestAHeartbeatAndItsRecordTakeTheSameMessages(t *testing.T) {
	for message, want := range map[string]string{
		"":                       "",
		"réplica: exit status 1": "",
		strings.Repeat("é", 512): "",
		strings.Repeat("é", 513): "message: Too long",
		"cut \xc3":               "UTF-8",
		"two\nlines":             "control characters",
		"\x1b[2J":                "control characters",
		"\u009b2J":               "control characters",
	} {
		expect(t, ValidatePeerLease(&peering.PeerLease{Spec: peering.PeerLeaseSpec{Holder: "h", State: peering.LeaseStateNotReady, Message: message}}), want)
		peer := validPeer()
		peer.Status.Lease = &peering.LeaseRecord{Holder: "h", State: peering.LeaseStateNotReady, Message: message}
		expect(t, ValidatePeerEndpointStatusUpdate(peer, nil), want)
	}
}

func TestOtherSpellingsDrawAWarningWithTheCanonicalOne(t *testing.T) {
	binding := validBinding()
	binding.Spec.Addresses = []string{"192.0.2.1", "2001:DB8:0::1"}
	binding.Spec.SourceRanges = []string{"192.0.2.7/24", "::ffff:192.0.2.0/120"}
	binding.Spec.Ports[0].TargetPort = new(intstr.FromString("80"))
	expect(t, ValidateLBBinding(binding), "")
	if diff := cmp.Diff([]string{
		`spec.addresses[1]: "2001:DB8:0::1" is read as "2001:db8::1"`,
		`spec.sourceRanges[0]: "192.0.2.7/24" is read as "192.0.2.0/24"`,
		`spec.sourceRanges[1]: "::ffff:192.0.2.0/120" is read as "192.0.2.0/24"`,
		`spec.ports[0].targetPort: "80" is read as the number 80`,
	}, WarningsForLBBinding(binding)); diff != "" {
		t.Error(diff)
	}
}

func FuzzAcceptedAddressesAreRoutable(f *testing.F) {
	for _, seed := range []string{"192.0.2.1", "::ffff:7f00:1", "fe80::1", "0x7f.1", "2001:db8::1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if len(peerAddresses([]string{text}, nil, nil, field.NewPath("a"))) > 0 {
			return
		}
		if address, err := netip.ParseAddr(text); err != nil || !address.Unmap().IsGlobalUnicast() {
			t.Errorf("%q was accepted", text)
		}
	})
}
