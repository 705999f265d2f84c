package hostlb

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func addresses(text string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(text)} }

func webSpec() provider.Spec {
	return provider.Spec{Listeners: []provider.Listener{{Name: "web", Port: 80, Protocol: v1alpha1.ProtocolTCP}}}
}

func newHost(t *testing.T, bind string) Host {
	t.Helper()
	host, err := NewHost(bind, []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")})
	if err != nil {
		t.Fatal(err)
	}
	return host
}

func reasonOf(err error) string {
	if refused, ok := errors.AsType[*provider.RefusedError](err); ok {
		return refused.Reason
	}
	return ""
}

func TestCheckRefusesWhatAHostCannotDo(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*provider.Spec)
		want   string
	}{
		"the bind address, mapped": {func(s *provider.Spec) { s.Addresses = addresses("::ffff:192.0.2.1") }, ""},
		"an allowed address":       {func(s *provider.Spec) { s.Addresses = addresses("198.51.100.1") }, ""},
		"another address":          {func(s *provider.Spec) { s.Addresses = addresses("192.0.2.2") }, v1alpha1.ReasonNotAllowed},
		"SCTP":                     {func(s *provider.Spec) { s.Listeners[0].Protocol = v1alpha1.ProtocolSCTP }, v1alpha1.ReasonUnsupported},
		"TCP and UDP on one port":  {addUDP, ""},
		"UDP with a PROXY header":  {func(s *provider.Spec) { addUDP(s); s.ProxyProtocol = new(true) }, v1alpha1.ReasonUnsupported},
		"UDP with a limit":         {func(s *provider.Spec) { addUDP(s); s.MaxConnectionsPerBackend = new(int32(1)) }, v1alpha1.ReasonUnsupported},
		"no port":                  {func(s *provider.Spec) { s.Listeners = nil }, v1alpha1.ReasonUnsupported},
		"a port twice":             {func(s *provider.Spec) { s.Listeners = append(s.Listeners, s.Listeners[0]) }, v1alpha1.ReasonUnsupported},
		"parameters":               {func(s *provider.Spec) { s.Parameters = map[string]string{"a": "b"} }, v1alpha1.ReasonUnsupported},
		"a Service":                {func(s *provider.Spec) { s.Service = &v1alpha1.ServiceOrigin{ExternalTrafficPolicy: "Cluster"} }, ""},
		"Local with no check port": {func(s *provider.Spec) { s.Service = &v1alpha1.ServiceOrigin{ExternalTrafficPolicy: "Local"} }, v1alpha1.ReasonUnsupported},
	} {
		spec := webSpec()
		test.change(&spec)
		if err := newHost(t, "192.0.2.1").Check(spec); reasonOf(err) != test.want {
			t.Errorf("%s: got %v, want reason %q", name, err, test.want)
		}
	}
}

func TestBindAddressMustBeAUnicastIP(t *testing.T) {
	for address, valid := range map[string]bool{"": true, "0.0.0.0": true, "::": true, "localhost": false, "224.0.0.1": false, "fe80::1%eth0": false, "192.0.2.1:80": false} {
		if errs := ValidateBindAddress(address, nil); (len(errs) == 0) != valid {
			t.Errorf("%q: %v", address, errs)
		}
	}
}

func tcp(address string) Socket {
	return Socket{netip.MustParseAddrPort(address), v1alpha1.ProtocolTCP}
}

func TestOverlap(t *testing.T) {
	if s := tcp("[::]:80"); s.Overlaps(Socket{s.AddrPort, v1alpha1.ProtocolUDP}) {
		t.Error("TCP and UDP cannot share a port")
	}
	for pair, want := range map[string]bool{
		"192.0.2.1:80 192.0.2.1:80": true, "192.0.2.1:80 192.0.2.1:81": false, "192.0.2.1:80 192.0.2.2:80": false,
		"0.0.0.0:80 192.0.2.1:80": true, "0.0.0.0:80 [::1]:80": false, "[::]:80 192.0.2.1:80": true, "[::]:80 0.0.0.0:80": true,
	} {
		first, second, _ := strings.Cut(pair, " ")
		if a, b := tcp(first), tcp(second); a.Overlaps(b) != want || b.Overlaps(a) != want {
			t.Errorf("%s: want %v", pair, want)
		}
	}
}

func TestListenErrorsSayWhatToDo(t *testing.T) {
	for cause, advice := range map[syscall.Errno]string{
		syscall.EADDRINUSE: "choose another port", syscall.EADDRNOTAVAIL: "ip_nonlocal_bind", syscall.EACCES: "CAP_NET_BIND_SERVICE",
	} {
		if err := ListenError(tcp("192.0.2.1:80"), cause); reasonOf(err) == "" || !strings.Contains(err.Error(), advice) {
			t.Errorf("%v: %v", cause, err)
		}
	}
}

// serversFor returns what the host makes of a spec with one backend.
func serversFor(host Host, spec *provider.Spec, backend *provider.Backend) ([]Server, *v1alpha1.SkippedBackend) {
	b := host.Next(nil, &provider.Request{Balancer: provider.Balancer{Spec: *spec, Backends: []provider.Backend{*backend}}}, time.Time{})
	if len(b.Skipped) > 0 {
		return b.Servers, &b.Skipped[0]
	}
	return b.Servers, nil
}

func TestABackendBecomesAServerOrIsSkipped(t *testing.T) {
	checkOn := func(port string) *v1alpha1.Probe {
		return &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: new(intstr.FromString(port))}}
	}
	for name, test := range map[string]struct {
		bind, address string
		check         *v1alpha1.Probe
		checkPort     uint16
		skipped       string
	}{
		"plain":                   {bind: "192.0.2.1", address: "192.0.2.2", checkPort: 80},
		"a check's own port":      {bind: "192.0.2.1", address: "192.0.2.2", check: checkOn("health"), checkPort: 81},
		"a check's missing port":  {bind: "192.0.2.1", address: "192.0.2.2", check: checkOn("other"), skipped: v1alpha1.ReasonNoTargetPort},
		"a loop":                  {bind: "192.0.2.1", address: "192.0.2.1", skipped: v1alpha1.ReasonUnusableAddress},
		"a loop through wildcard": {bind: "0.0.0.0", address: "127.0.0.5", skipped: v1alpha1.ReasonUnusableAddress},
		"the unspecified address": {bind: "192.0.2.1", address: "0.0.0.0", skipped: v1alpha1.ReasonUnusableAddress},
		"an address with a zone":  {bind: "192.0.2.1", address: "fe80::1%eth0", skipped: v1alpha1.ReasonUnusableAddress},
		"the other family":        {bind: "0.0.0.0", address: "::1", checkPort: 80},
	} {
		spec := webSpec()
		spec.HealthCheck = test.check
		servers, skipped := serversFor(newHost(t, test.bind), &spec, &provider.Backend{Addresses: addresses(test.address), Ports: []v1alpha1.PeerPort{
			{Name: "web", Port: 80, Protocol: v1alpha1.ProtocolTCP}, {Name: "health", Port: 81, Protocol: v1alpha1.ProtocolTCP},
		}})
		want := []Server{{ServerID: ServerID{Listener: 80, Target: netip.AddrPortFrom(addresses(test.address)[0], 80)}, CheckPort: test.checkPort}}
		if skipped != nil && skipped.Reason != test.skipped || skipped == nil && !slices.Equal(servers, want) {
			t.Errorf("%s: got %v, %+v", name, servers, skipped)
		}
	}
}

func TestAWildcardListenerNeverSendsToItsOwnHost(t *testing.T) {
	host, spec := newHost(t, "0.0.0.0"), webSpec()
	host.local = func() []netip.Addr { return addresses("192.0.2.1") }
	for address, loop := range map[string]bool{"192.0.2.1": true, "192.0.2.2": false} {
		if _, skipped := serversFor(host, &spec, &provider.Backend{Addresses: addresses(address)}); (skipped != nil) != loop {
			t.Errorf("%s: skipped = %+v", address, skipped)
		}
	}
}

func TestNoListenerSendsToAnotherOfItsBalancer(t *testing.T) {
	spec := provider.Spec{Listeners: []provider.Listener{
		{Port: 80, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromInt32(81))},
		{Port: 81, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromInt32(80))},
	}}
	if _, skipped := serversFor(newHost(t, "192.0.2.1"), &spec, &provider.Backend{Addresses: addresses("192.0.2.1")}); skipped == nil {
		t.Error("the loop was accepted")
	}
}

func TestAServicesAnnotationsAreNoReasonToRefuseIt(t *testing.T) {
	spec := webSpec()
	spec.Service, spec.Parameters = &v1alpha1.ServiceOrigin{}, map[string]string{"meta.helm.sh/release-name": "web"}
	if err := newHost(t, "192.0.2.1").Check(spec); err != nil {
		t.Error(err)
	}
}

func addUDP(s *provider.Spec) {
	s.Listeners = append(s.Listeners, provider.Listener{Port: s.Listeners[0].Port, Protocol: v1alpha1.ProtocolUDP})
}
