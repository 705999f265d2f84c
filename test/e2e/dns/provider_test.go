//go:build e2e

package dns

// The tests in this file call the provider directly.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"

	dnsprovider "github.com/peer-apiserver/peer-apiserver/internal/provider/dns"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func newProvider(t *testing.T, bind *framework.BIND) provider.Provider {
	t.Helper()
	p, err := dnsprovider.New(dnsprovider.Config{Server: bind.Address(), Zone: framework.Zone, TSIGKeyFile: bind.KeyFile})
	framework.Must(t, err)
	return p
}

// request describes the balancer db. Its backend db-N has the address 192.0.2.N.
func request(numbers ...int) provider.Request {
	r := provider.Request{Balancer: provider.Balancer{
		Ref:  provider.Ref{ID: "our-id", Namespace: namespace, Name: "db"},
		Spec: provider.Spec{Listeners: []provider.Listener{{Name: "pg", Port: 5432, Protocol: v1alpha1.ProtocolTCP}}},
	}}
	for _, n := range numbers {
		r.Backends = append(r.Backends, provider.Backend{
			Name: fmt.Sprint("db-", n), State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(n)})},
		})
	}
	return r
}

func resync(r provider.Request) provider.Request {
	r.Resync = true
	return r
}

func ensure(t *testing.T, p provider.Provider, r provider.Request) provider.Status {
	t.Helper()
	status, err := p.Ensure(t.Context(), r)
	framework.Must(t, err)
	return status
}

func isConflict(err error) bool {
	refused, ok := errors.AsType[*provider.RefusedError](err)
	return ok && refused.Reason == v1alpha1.ReasonConflict
}

func TestDNSConformance(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	_, before := bind.Transfer(t)
	conformance.Run(t, conformance.Config{
		New:     func(t *testing.T) provider.Provider { return newProvider(t, bind) },
		Restart: func(t *testing.T, _ provider.Provider) provider.Provider { return newProvider(t, bind) },
		Targets: func(t *testing.T, ref provider.Ref) (targets []netip.Addr) {
			addresses, err := bind.Lookup(t.Context(), ref.Name+"."+ref.Namespace, dns.TypeA)
			framework.Must(t, err)
			for _, address := range addresses {
				targets = append(targets, netip.MustParseAddr(address))
			}
			return targets
		},
	})
	expectZone(t, bind, before)
}

func TestDNSEachChangeIsOneUpdate(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	p := newProvider(t, bind)
	ensure(t, p, request(1))
	first, _ := bind.Transfer(t)

	ctx, stop := context.WithCancel(t.Context())
	var reader sync.WaitGroup
	defer reader.Wait()
	defer stop()
	reader.Go(func() {
		for ctx.Err() == nil {
			for name, rrtype := range map[string]uint16{db: dns.TypeA, "_pg._tcp." + db: dns.TypeSRV} {
				if got, err := bind.Lookup(t.Context(), name, rrtype); len(got) != 1 {
					t.Errorf("while the only backend was replaced, %s was %q: %v", name, got, err)
					return
				}
			}
		}
	})
	const changes = 50
	for i := range changes {
		ensure(t, p, request(i+2))
		ensure(t, p, request(i+2))
		ensure(t, p, resync(request(i+2)))
	}
	if last, _ := bind.Transfer(t); last-first != changes {
		t.Errorf("%d changes raised the serial number by %d", changes, last-first)
	}
}

func TestDNSResyncRepairsDrift(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	ensure(t, newProvider(t, bind), request(1, 2))
	bind.Update(t, "add "+dbName+" 60 MX 1 ns."+framework.Zone, "add "+dbName+" 60 TXT note", "add www."+dbName+" 60 A 198.51.100.1")
	_, want := bind.Transfer(t)
	for _, drift := range []string{
		"delete " + dbName + " A",
		"delete db-1." + dbName,
		"delete _pg._tcp." + dbName,
		"add " + dbName + " 5 A 198.51.100.1",
		"add db-2." + dbName + " 5 AAAA 2001:db8::1",
		"add db-2." + dbName + " 3600 A 192.0.2.2",
		"add _pg._tcp." + dbName + " 5 SRV 0 1 1 ns." + framework.Zone,
	} {
		t.Log(drift)
		bind.Update(t, drift)
		ensure(t, newProvider(t, bind), resync(request(1, 2)))
		expectZone(t, bind, want)
	}
}

func TestDNSSomeoneElsesRecordIsAConflict(t *testing.T) {
	t.Parallel()
	// Each case has a namespace of its own.
	cases := map[string]struct{ record, want string }{
		"address":   {"db.address A 192.0.2.1", "db.address.example.test has a record"},
		"text":      {"db.text TXT note", "db.text.example.test has a record"},
		"alias":     {"db.alias CNAME ns", "db.alias.example.test has a record"},
		"srv":       {"_pg._tcp.db.srv SRV 0 1 1 ns", "_pg._tcp.db.srv.example.test has a record"},
		"marker":    {"_peer-apiserver.db.marker TXT note", "_peer-apiserver.db.marker.example.test has a record"},
		"other":     {`_peer-apiserver.db.other TXT "peer-apiserver/v1" "other-id"`, "another installation, with the ID other-id"},
		"delegated": {"delegated NS ns", "delegated.example.test is delegated"},
		"protocol":  {"_tcp.db.protocol NS ns", "_tcp.db.protocol.example.test is delegated"},
		"child":     {"", "child.example.test is delegated"},
		"moved":     {"moved DNAME elsewhere.test.", "moved.example.test has a DNAME record"},
	}
	options := framework.BINDOptions{ChildZones: []string{"child"}}
	for _, test := range cases {
		options.Records += test.record + "\n"
	}
	bind := framework.StartBIND(t, options)
	p := newProvider(t, bind)
	_, before := bind.Transfer(t)
	for name, test := range cases {
		r := request(1)
		r.Namespace = name
		if _, err := p.Ensure(t.Context(), r); !isConflict(err) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want a conflict with %q", name, err, test.want)
		}
		if err := p.Delete(t.Context(), r.Balancer); err != nil && !isConflict(err) {
			t.Errorf("%s: Delete: %v", name, err)
		}
	}
	expectZone(t, bind, before)

	t.Log("a name of ours that has become an alias")
	ensure(t, p, request(1))
	bind.Update(t, "delete "+dbName, "add "+dbName+" 60 CNAME ns."+framework.Zone)
	for _, r := range []provider.Request{request(2), resync(request(1))} {
		if _, err := p.Ensure(t.Context(), r); !isConflict(err) || !strings.Contains(err.Error(), "has a CNAME record") {
			t.Errorf("got %v", err)
		}
	}
	framework.Must(t, p.Delete(t.Context(), request().Balancer))
	expectZone(t, bind, append(before, dbName+" 60 IN CNAME ns.example.test."))
}

func TestDNSATakenMemberNameHoldsUpNoOtherMember(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{Records: "db-2." + db + " A 198.51.100.2"})
	p := newProvider(t, bind)
	_, before := bind.Transfer(t)
	expect := func(status provider.Status, skipped []string, addresses ...string) {
		t.Helper()
		if !slices.EqualFunc(status.Skipped, skipped, func(b v1alpha1.SkippedBackend, name string) bool {
			return b.Name == name && b.Reason == v1alpha1.ReasonConflict
		}) || !strings.Contains(status.Degraded, "db-2.db.default.example.test has a record") {
			t.Errorf("got %+v, want conflicts for %q", status, skipped)
		}
		framework.Must(t, bind.Answers(t.Context(), db, dns.TypeA, addresses...))
	}
	expect(ensure(t, p, request(1, 2)), []string{"db-2"}, "192.0.2.1")
	expect(ensure(t, p, request(2, 3, 4, 5)), []string{"db-2"}, "192.0.2.3", "192.0.2.4", "192.0.2.5")

	alias, delegation := "db-3."+dbName+" 60 IN CNAME ns.example.test.", "db-4."+dbName+" 60 IN NS ns.example.test."
	bind.Update(t, "delete db-3."+dbName, "add "+alias, "add "+delegation)
	expect(ensure(t, p, resync(request(2, 3, 4, 5))), []string{"db-2", "db-3", "db-4"}, "192.0.2.5")
	framework.Must(t, p.Delete(t.Context(), request().Balancer))
	expectZone(t, bind, append(before, alias, delegation))
}

func TestDNSAWildcardIsNoConflict(t *testing.T) {
	t.Parallel()
	for _, records := range []string{
		"* A 198.51.100.1\n* TXT note",
		"*.default CNAME text\ntext TXT note",
		"*.default CNAME elsewhere.test.",
		"*.db.default CNAME missing",
		"*.db.default AAAA 2001:db8::1\n*.db.default TXT note",
	} {
		t.Log(records)
		bind := framework.StartBIND(t, framework.BINDOptions{Records: records})
		p := newProvider(t, bind)
		_, before := bind.Transfer(t)
		if _, err := p.Get(t.Context(), request().Balancer); !errors.Is(err, provider.ErrNotFound) {
			t.Errorf("Get: %v", err)
		}
		for _, r := range []provider.Request{request(), resync(request()), request(1), resync(request(1))} {
			ensure(t, p, r)
		}
		framework.Must(t, bind.Answers(t.Context(), "db-1."+db, dns.TypeA, "192.0.2.1"))
		framework.Must(t, p.Delete(t.Context(), request().Balancer))
		expectZone(t, bind, before)
	}
}

func TestDNSOneInstallationWinsARaceForAName(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	p := newProvider(t, bind)
	for round := range 10 {
		name, errs := fmt.Sprint("db", round), make([]error, 4)
		var calls sync.WaitGroup
		for i := range errs {
			r := request(i)
			r.Name, r.ID = name, fmt.Sprint("id-", i)
			calls.Go(func() { _, errs[i] = p.Ensure(t.Context(), r) })
		}
		calls.Wait()
		winner := slices.Index(errs, nil)
		if others := slices.DeleteFunc(slices.Clone(errs), isConflict); len(others) != 1 || winner < 0 {
			t.Fatalf("got %v, want one success and otherwise conflicts", errs)
		}
		framework.Must(t, bind.Answers(t.Context(), name+"."+namespace, dns.TypeA, fmt.Sprint("192.0.2.", winner)))
	}
}

func TestDNSTheLargestBindingsFitInOneUpdate(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	p := newProvider(t, bind)
	_, before := bind.Transfer(t)
	for _, test := range []struct {
		stem        string
		ports, want int
	}{
		{"a", 3, 100},
		{strings.Repeat("b", 60), 1, 60},
		{strings.Repeat("c", 60), 1, 60},
		{"d", 10, 50},
	} {
		r := request()
		r.Spec.Listeners = nil
		for i := range test.ports {
			r.Spec.Listeners = append(r.Spec.Listeners, provider.Listener{Name: fmt.Sprint("p", i), Port: 1, Protocol: v1alpha1.ProtocolTCP})
		}
		for i := range 120 {
			r.Backends = append(r.Backends, request(i).Backends[0])
			r.Backends[i].Name = fmt.Sprintf("%s%03d", test.stem, i)
		}
		ensure(t, p, r)
		status := ensure(t, p, resync(r))
		addresses, err := bind.Lookup(t.Context(), db, dns.TypeA)
		if err != nil || len(addresses) != test.want || len(status.Skipped) != 120-test.want || status.Degraded == "" {
			t.Errorf("%+v: got %d addresses, %d skipped, %q and %v", test, len(addresses), len(status.Skipped), status.Degraded, err)
		}
	}
	framework.Must(t, p.Delete(t.Context(), request().Balancer))
	expectZone(t, bind, before)
}

func TestDNSAnswersThatLagBehindUpdatesHideNoChange(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{Signed: true})
	p := newProvider(t, bind)
	// As the controller does, repeat a call that fails. One that succeeds must have taken effect.
	follow := func(r provider.Request) {
		framework.Eventually(t, "a change", func() error {
			status, err := p.Ensure(t.Context(), r)
			if isConflict(err) || len(status.Skipped) > 0 {
				t.Errorf("the provider took its own records for someone else's: %+v, %v", status, err)
			}
			return err
		})
	}
	// Answers catch up in order, so once they have this record they have every earlier change.
	expect := func(round string, addresses ...string) {
		bind.Update(t, "add "+round+"."+framework.Zone+" 5 A 198.51.100.1")
		awaitAnswer(t, bind, round, dns.TypeA, "198.51.100.1")
		framework.Must(t, bind.Answers(t.Context(), db, dns.TypeA, addresses...))
	}
	remove := func() {
		framework.Eventually(t, "the deletion", func() error { return p.Delete(t.Context(), request().Balancer) })
	}
	for round := range 15 {
		follow(request(1))
		follow(request(1, 2))
		follow(request(1, 2, 3))
		expect(fmt.Sprint("added", round), "192.0.2.1", "192.0.2.2", "192.0.2.3")
		follow(request(4))
		follow(request(1, 2, 3))
		expect(fmt.Sprint("undone", round), "192.0.2.1", "192.0.2.2", "192.0.2.3")
		remove()
		expect(fmt.Sprint("deleted", round))
		follow(request(1))
		remove()
		expect(fmt.Sprint("brief", round))
	}
}

func TestDNSAMemberReturnsBesideARecordOfAnotherType(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	p := newProvider(t, bind)
	ensure(t, p, request(1))
	bind.Update(t, "add db-1."+dbName+" 60 TXT rack-4")
	_, want := bind.Transfer(t)
	ensure(t, p, request())
	ensure(t, p, request(1))
	expectZone(t, bind, want)
}
