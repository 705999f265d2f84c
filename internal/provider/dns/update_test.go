package dns

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// modelZone has records by name, and applies updates as sections 3.2 and 3.4 of RFC 2136 say.
type modelZone map[string][]dns.RR

func (z modelZone) lookup(name string, rrtype uint16) []dns.RR {
	return slices.DeleteFunc(slices.Clone(z[name]), func(r dns.RR) bool { return rrtype != dns.TypeANY && r.Header().Rrtype != rrtype })
}

func (z modelZone) add(records ...dns.RR) {
	for _, record := range records {
		z[record.Header().Name] = append(z[record.Header().Name], record)
	}
}

func (z modelZone) lines() []string {
	var lines []string
	for _, record := range slices.Concat(slices.Collect(maps.Values(z))...) {
		lines = append(lines, record.String())
	}
	slices.Sort(lines)
	return lines
}

func (z modelZone) apply(u *update) bool {
	if len(u.unchanged) > 0 && digest(inClass(dns.ClassINET, z.lookup(u.unchanged[0].Header().Name, dns.TypeTXT))) != digest(u.unchanged) ||
		slices.ContainsFunc(u.absences, func(a absence) bool { return len(z.lookup(a.name, a.rrtype)) > 0 }) {
		return false
	}
	for _, change := range u.changes {
		switch h := change.Header(); h.Class {
		case dns.ClassANY:
			z[h.Name] = slices.DeleteFunc(z[h.Name], func(r dns.RR) bool { return r.Header().Rrtype == h.Rrtype })
		case dns.ClassNONE:
			deleted := inClass(dns.ClassINET, []dns.RR{change})[0]
			z[h.Name] = slices.DeleteFunc(z[h.Name], func(r dns.RR) bool { return dns.IsDuplicate(r, deleted) })
		default:
			z.add(change)
		}
	}
	return true
}

func (z modelZone) ownership(t *testing.T, d domain) ownership {
	t.Helper()
	have, err := parseOwnership("our-id", z.lookup(d.absolute(markerName), dns.TypeTXT))
	if err != nil {
		t.Fatal(err)
	}
	return have
}

// plan returns the update that Ensure would send, and what the domain should then hold.
func (z modelZone) plan(t *testing.T, p publisher, balancer provider.Balancer) (*update, modelZone) {
	t.Helper()
	published, err := p.publish(balancer, nil)
	if err != nil {
		t.Fatal(err)
	}
	marker, want := p.marker(balancer.ID, published.records), modelZone{}
	want.add(append(slices.Concat(slices.Collect(maps.Values(published.records))...), marker)...)
	return writeUpdate(p.domain, z.ownership(t, p.domain), published.records, marker), want
}

func TestAChangeRewritesOnlyTheNamesThatDiffer(t *testing.T) {
	p, zone := publisher{domain: testDomain, ttl: 5}, modelZone{}
	first, _ := zone.plan(t, p, testBalancer(readyBackend("a", 1), readyBackend("b", 2)))
	zone.apply(first)
	second, _ := zone.plan(t, p, testBalancer(readyBackend("a", 1), readyBackend("c", 3)))
	var got []string
	for _, change := range second.changes {
		h := change.Header()
		got = append(got, fmt.Sprint(map[bool]string{true: "add", false: "delete"}[h.Class == dns.ClassINET], " ", dns.Type(h.Rrtype), " ", strings.TrimSuffix(h.Name, ".prod.example.com.")))
	}
	want := []string{
		"delete A db", "delete AAAA db", "add A db", "add A db",
		"delete SRV _pg._tcp.db", "add SRV _pg._tcp.db", "add SRV _pg._tcp.db",
		"add A c.db", "delete A b.db", "delete AAAA b.db",
		"delete TXT _peer-apiserver.db", "add TXT _peer-apiserver.db",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestAnUpdateThatLosesARaceChangesNothing(t *testing.T) {
	for _, meanwhile := range []string{
		"b.db.prod A 198.51.100.1",
		"b.db.prod AAAA 2001:db8::1",
		"b.db.prod CNAME www",
		"db.prod CNAME www",
		"db.prod NS ns",
		"db.prod DNAME elsewhere",
		"prod NS ns",
		"_tcp.db.prod NS ns",
		"_peer-apiserver.db.prod TXT another",
	} {
		p, zone := publisher{domain: testDomain, ttl: 5}, modelZone{}
		first, _ := zone.plan(t, p, testBalancer(readyBackend("a", 1)))
		zone.apply(first)
		second, _ := zone.plan(t, p, testBalancer(readyBackend("b", 2)))
		record, err := dns.NewRR("$ORIGIN example.com.\n" + meanwhile)
		if err != nil {
			t.Fatal(err)
		}
		if zone.add(record); zone.apply(second) {
			t.Errorf("the update went through beside %s", meanwhile)
		}
	}
}

// randomBalancer tends to extremes, which are where an update outgrows a message.
func randomBalancer(random *rand.Rand) provider.Balancer {
	pick := func(values ...int) int { return values[random.IntN(len(values))] }
	balancer := testBalancer()
	balancer.Spec.Listeners = nil
	for i := range pick(1, 1, 3, 40) {
		balancer.Spec.Listeners = append(balancer.Spec.Listeners, provider.Listener{
			Name: fmt.Sprint(strings.Repeat("p", pick(1, 60)), i), Port: uint16(i + 1), Protocol: v1alpha1.ProtocolTCP,
		})
	}
	if len(balancer.Spec.Listeners) == 1 && random.IntN(2) == 0 {
		balancer.Spec.Listeners[0].Name = ""
	}
	stem := strings.Repeat(string(rune('a'+random.IntN(2))), pick(1, 35, 60, 100))
	for i := range pick(0, 1, 5, 130) {
		backend := readyBackend(fmt.Sprint(stem, i), pick(i, i, i, 1))
		backend.Weight = int32(pick(0, 1, 1, 1, 1, 256))
		if random.IntN(10) == 0 {
			backend.Hostname = "shared"
			backend.Addresses = append(backend.Addresses, netip.MustParseAddr(fmt.Sprint("2001:db8::", i)))
		}
		balancer.Backends = append(balancer.Backends, backend)
	}
	return balancer
}

func TestAnyHistoryOfUpdatesConvergesAndLeavesNothing(t *testing.T) {
	longZone := strings.Repeat(strings.Repeat("z", 55)+".", 3)
	// The longest key name and signature take this much of a message.
	const signatureSize = 255 + 10 + 13 + 16 + 64
	for seed := range uint64(40) {
		random, zone := rand.New(rand.NewPCG(seed, 0)), modelZone{}
		d := []domain{testDomain, {name: "db.prod." + longZone, zone: longZone}}[seed%2]
		var foreign []dns.RR
		var last *update
		for step := range 8 {
			p := publisher{domain: d, ttl: uint32(5 + random.IntN(2)), settings: settings{publishNotReady: random.IntN(2) == 0}}
			balancer := randomBalancer(random)
			u, want := zone.plan(t, p, balancer)
			if packed, err := updateMessage(d.zone, u.prerequisites(), u.changes).Pack(); err != nil || len(packed)+signatureSize > dns.MaxMsgSize {
				t.Fatalf("seed %d, step %d: the update has %d bytes: %v", seed, step, len(packed), err)
			}
			if want.add(foreign...); !zone.apply(u) || !slices.Equal(zone.lines(), want.lines()) {
				t.Fatalf("seed %d, step %d:\n%s", seed, step, cmp.Diff(want.lines(), zone.lines()))
			}
			if again, _ := zone.plan(t, p, balancer); len(again.changes) > 0 {
				t.Fatalf("seed %d, step %d: the same request changes %v", seed, step, again.changes)
			}
			if step == 0 {
				// Other types at our names, and other TXT records beside the marker, are not ours.
				foreign = []dns.RR{&dns.MX{Hdr: p.header(apex, dns.TypeMX), Mx: "mail."}, &dns.TXT{Hdr: p.header(markerName, dns.TypeTXT), Txt: []string{"note"}}}
				zone.add(foreign...)
			}
			last = u
		}
		want := modelZone{}
		if want.add(foreign...); !zone.apply(deleteUpdate(d, zone.ownership(t, d))) || !slices.Equal(zone.lines(), want.lines()) {
			t.Fatalf("seed %d: deletion left %v", seed, zone.lines())
		}
		if zone.apply(last) {
			t.Fatalf("seed %d: an update that arrived after the deletion went through", seed)
		}
	}
}
