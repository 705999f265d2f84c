package dns

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var testDomain = domain{name: "db.prod.example.com.", zone: "example.com."}

func readyBackend(name string, n int) provider.Backend {
	return provider.Backend{
		Name: name, State: provider.BackendReady, Weight: 1,
		Addresses: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(n)})},
		Ports:     []v1alpha1.PeerPort{{Name: "pg", Port: 5432, Protocol: v1alpha1.ProtocolTCP}},
	}
}

func testBalancer(backends ...provider.Backend) provider.Balancer {
	return provider.Balancer{
		Ref:      provider.Ref{ID: "our-id", Namespace: "prod", Name: "db"},
		Spec:     provider.Spec{Listeners: []provider.Listener{{Name: "pg", Port: 1, Protocol: v1alpha1.ProtocolTCP}}},
		Backends: backends,
	}
}

// summary lists records as "NAME DATA" without the domain, and skipped backends as "skipped NAME REASON".
func summary(p publication) []string {
	var lines []string
	for name, set := range p.records {
		for _, record := range set {
			data := strings.TrimPrefix(record.String(), record.Header().String())
			lines = append(lines, string(name)+" "+strings.TrimSuffix(data, "."+testDomain.name))
		}
	}
	for _, skipped := range p.skipped {
		lines = append(lines, "skipped "+skipped.Name+" "+skipped.Reason)
	}
	slices.Sort(lines)
	return lines
}

func TestWhatABackendAddsToTheDomain(t *testing.T) {
	type world struct {
		publisher
		a, b  *provider.Backend
		port  *provider.Listener
		taken map[relativeName]string
	}
	a := []string{"@ 192.0.2.1", "a 192.0.2.1", "_pg._tcp 0 1 5432 a"}
	withB := func(label, srv string) []string {
		return append([]string{"@ 192.0.2.2", label + " 192.0.2.2", "_pg._tcp " + srv + " " + label}, a...)
	}
	long := strings.Repeat("x", 70)
	for name, test := range map[string]struct {
		edit func(*world)
		want []string
	}{
		"Ready":        {func(*world) {}, withB("b", "0 1 5432")},
		"NotReady":     {func(w *world) { w.b.State = provider.BackendNotReady }, a},
		"Draining":     {func(w *world) { w.b.State = provider.BackendDraining }, a},
		"weight 0":     {func(w *world) { w.b.Weight = 0 }, a},
		"weight 256":   {func(w *world) { w.b.Weight = 256 }, withB("b", "0 256 5432")},
		"another port": {func(w *world) { w.b.Ports[0].Port = 5433 }, withB("b", "0 1 5433")},
		"published while NotReady": {
			func(w *world) { w.b.State, w.settings.publishNotReady = provider.BackendNotReady, true }, withB("b", "1 1 5432"),
		},
		"published while Draining": {
			func(w *world) { w.b.State, w.settings.publishNotReady = provider.BackendDraining, true }, withB("b", "1 1 5432")[1:],
		},
		"two families": {
			func(w *world) { w.b.Addresses = append(w.b.Addresses, netip.MustParseAddr("2001:db8::2")) },
			append(withB("b", "0 1 5432"), "@ 2001:db8::2", "b 2001:db8::2"),
		},
		"a shared address": {func(w *world) { w.b.Addresses = w.a.Addresses }, append([]string{"b 192.0.2.1", "_pg._tcp 0 1 5432 b"}, a...)},
		"an unnamed port":  {func(w *world) { w.port.Name, w.b.Weight = "", 0 }, a[:2]},
		"UDP": {
			func(w *world) {
				w.port.Protocol, w.port.TargetPort, w.b.Weight = v1alpha1.ProtocolUDP, new(intstr.FromInt32(53)), 0
			},
			[]string{a[0], a[1], "_pg._udp 0 1 53 a"},
		},
		"a hostname":       {func(w *world) { w.b.Hostname = "second" }, withB("second", "0 1 5432")},
		"a name with dots": {func(w *world) { w.b.Name = "b.example.com" }, withB("b-example-com-cd59d56f", "0 1 5432")},
		"a long name":      {func(w *world) { w.b.Name = long }, withB(long[:54]+"-c71bd109", "0 1 5432")},
		"the same hostname": {
			func(w *world) { w.a.Hostname, w.b.Hostname = "a", "a" }, withB("b-3e23e816", "0 1 5432"),
		},
		"a hostname that is another's name": {
			func(w *world) { w.b.Hostname = "a" }, withB("b-3e23e816", "0 1 5432"),
		},
		"a hostname that is the name of a peer that restarts": {
			func(w *world) { w.b.Hostname, w.a.State = "a", provider.BackendNotReady }, withB("b-3e23e816", "0 1 5432")[:3],
		},
		"the hostname of a dead peer": {
			func(w *world) {
				w.b.Hostname, w.b.State, w.settings.publishNotReady = "a", provider.BackendNotReady, true
			},
			withB("b-3e23e816", "1 1 5432"),
		},
		"no target port": {
			func(w *world) { w.port.TargetPort, w.b.Ports = new(intstr.FromString("pg")), nil }, append([]string{"skipped b NoTargetPort"}, a...),
		},
		"no address":          {func(w *world) { w.b.Addresses = nil }, append([]string{"skipped b UnusableAddress"}, a...)},
		"someone else's name": {func(w *world) { w.taken = map[relativeName]string{"b": "taken"} }, append([]string{"skipped b Conflict"}, a...)},
	} {
		balancer := testBalancer(readyBackend("a", 1), readyBackend("b", 2))
		w := world{publisher: publisher{domain: testDomain}, a: &balancer.Backends[0], b: &balancer.Backends[1], port: &balancer.Spec.Listeners[0]}
		test.edit(&w)
		got, err := w.publish(balancer, w.taken)
		if diff := cmp.Diff(slices.Sorted(slices.Values(test.want)), summary(got)); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestReadyBackendsAreTheLastToBeLeftOut(t *testing.T) {
	balancer := testBalancer()
	for i := range maxMembers + 1 {
		balancer.Backends = append(balancer.Backends, readyBackend(fmt.Sprintf("db-%03d", i), i))
	}
	balancer.Backends[7].State = provider.BackendNotReady
	got, err := publisher{domain: testDomain, settings: settings{publishNotReady: true}}.publish(balancer, nil)
	if err != nil || len(got.records[apex]) != maxMembers || !strings.HasPrefix(got.degraded, "100 of 101 backends are published. db-007 is skipped") {
		t.Errorf("got %d addresses, %q and %v", len(got.records[apex]), got.degraded, err)
	}
}

func TestNamesThatDNSCannotHold(t *testing.T) {
	label := strings.Repeat("x", 63)
	zone := label + "." + label + ".example.com."
	for _, test := range []struct{ name, namespace, want string }{
		{"a.b", "prod", "no dots"},
		{label + "x", "prod", "at most 63 characters"},
		{label, label[:40], "longer than the 253 characters"},
	} {
		if _, err := domainOf(provider.Ref{Name: test.name, Namespace: test.namespace}, zone); !isRefusal(err, v1alpha1.ReasonUnsupported, test.want) {
			t.Errorf("%+v: got %v", test, err)
		}
	}

	d, err := domainOf(provider.Ref{Name: label, Namespace: "prod"}, zone)
	if err != nil {
		t.Fatal(err)
	}
	longest := label[:maxNameLength-len(d.name)]
	balancer := testBalancer(readyBackend(longest, 1), readyBackend(longest+"x", 2))
	got, err := publisher{domain: d}.publish(balancer, nil)
	if err != nil || len(got.skipped) != 1 || got.skipped[0].Name != longest+"x" || got.skipped[0].Reason != reasonInvalidName {
		t.Errorf("skipped %+v, with the error %v", got.skipped, err)
	}
	if _, err := updateMessage(zone, nil, got.records[relativeName(longest)]).Pack(); err != nil {
		t.Errorf("the longest name: %v", err)
	}
	balancer.Spec.Listeners[0].Name = longest
	if _, err := (publisher{domain: d}).publish(balancer, nil); !isRefusal(err, v1alpha1.ReasonUnsupported, "ports: _"+longest) {
		t.Errorf("a long port name: %v", err)
	}
}

// Markers that a release has written stay in zones, so this text must never need a change.
func TestTheFormatOfAMarker(t *testing.T) {
	const text = "_peer-apiserver.db.prod.example.com.\t5\tIN\tTXT\t" + `"peer-apiserver/v1" "our-id" "@=c2566c42c818" "_pg._tcp=732e676cc838" "a=a197364077d1"`
	p := publisher{domain: testDomain, ttl: 5}
	published, err := p.publish(testBalancer(readyBackend("a", 1)), nil)
	if got := p.marker("our-id", published.records).String(); err != nil || got != text {
		t.Errorf("got %s and the error %v", got, err)
	}
	for _, test := range []struct {
		text, id string
		names    int
		otherID  string
		fails    bool
	}{
		{text: text, id: "our-id", names: 3},
		{text: text, id: "another-id", otherID: "our-id"},
		{text: `x. TXT "v=spf1 -all"`, id: "our-id"},
		{text: text + ` "www.example.com.=00"`, id: "our-id", fails: true},
	} {
		record, err := dns.NewRR(test.text)
		if err != nil {
			t.Fatal(err)
		}
		got, err := parseOwnership(test.id, []dns.RR{record})
		if len(got.digests) != test.names || got.exists() != (test.names > 0) || got.otherID != test.otherID || (err != nil) != test.fails {
			t.Errorf("%+v: got %+v, %v", test, got, err)
		}
	}
}
