package pool

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var (
	web      = Owner{Namespace: "mine", Name: "web"}
	sibling  = Owner{Namespace: "mine", Name: "ssh"}
	stranger = Owner{Namespace: "theirs", Name: "web"}
)

func ips(texts ...string) []netip.Addr { return convert.Addresses(texts) }

// request is the new binding web, and a pool of three addresses on the subnet of the host a.
type request struct {
	Config
	claims Claims
	spec   v1alpha1.LBBindingSpec
}

func newRequest() *request {
	return &request{claims: Claims{}, spec: v1alpha1.LBBindingSpec{Provider: "edge"}, Config: Config{
		Provider: "edge", Entries: []string{"192.0.2.100-192.0.2.102"}, HostAddresses: ips("192.0.2.21"),
		Hosts: []Host{{Name: "a", Listed: true, Report: protocol.AddressesReply{Networks: []netip.Prefix{
			netip.MustParsePrefix("192.0.2.21/24"), netip.MustParsePrefix("2001:db8::21/64"),
		}}}},
	}}
}

func (r *request) pool(entries ...string)    { r.Entries = entries }
func (r *request) names(addresses ...string) { r.spec.Addresses = addresses }
func (r *request) has(owner Owner, addresses ...string) {
	r.claims[owner] = Claim{Has: ips(addresses...)}
}

func (r *request) listens(owner Owner, addresses ...string) {
	r.Hosts[0].Balancers = append(r.Hosts[0].Balancers, Balancer{owner, ips(addresses...)})
}

func (r *request) hostHas(network string) {
	r.Hosts[0].Report.Networks = append(r.Hosts[0].Report.Networks, netip.MustParsePrefix(network))
}

func (r *request) service(families ...v1alpha1.IPFamily) {
	r.spec.Service = &v1alpha1.ServiceOrigin{IPFamilies: families}
}

// allocate returns the addresses, or the reason of a refusal, or another error.
func (r *request) allocate() string {
	r.claims[web] = Claim{Has: r.claims[web].Has, Names: ips(r.spec.Addresses...)}
	addresses, err := New(r.Config).Allocate(web, &r.spec, r.claims)
	if refusal, ok := errors.AsType[*provider.RefusedError](err); ok {
		return refusal.Reason
	} else if err != nil {
		return err.Error()
	}
	return strings.Trim(fmt.Sprint(addresses), "[]")
}

func TestAllocate(t *testing.T) {
	const (
		a, b, c, six = "192.0.2.100", "192.0.2.101", "192.0.2.102", "2001:db8::100"
		v4, v6       = v1alpha1.IPFamilyIPv4, v1alpha1.IPFamilyIPv6
	)
	awaitHost := func(r *request) { r.Hosts = append(r.Hosts, Host{Name: "b", Awaited: true}) }
	for name, test := range map[string]struct {
		change func(*request)
		want   string
	}{
		"a new binding":                {func(*request) {}, a},
		"the first is claimed":         {func(r *request) { r.has(sibling, a) }, b},
		"the first is retained":        {func(r *request) { r.listens(sibling, a) }, b},
		"another binding names it":     {func(r *request) { r.claims[stranger] = Claim{Names: ips(a)} }, b},
		"and it is the last":           {func(r *request) { r.pool(a); r.claims[stranger] = Claim{Names: ips(a)} }, a},
		"none is left":                 {func(r *request) { r.has(sibling, a, b); r.listens(stranger, c) }, "PoolExhausted"},
		"it has one":                   {func(r *request) { r.has(web, c) }, c},
		"which has left the pool":      {func(r *request) { r.has(web, c); r.pool() }, c},
		"no pool":                      {func(r *request) { r.pool() }, ""},
		"both families":                {func(r *request) { r.pool(six, a) }, a + " " + six},
		"one family is used up":        {func(r *request) { r.pool(six, a); r.has(sibling, six) }, "PoolExhausted"},
		"an older provider has some":   {func(r *request) { r.Elsewhere = []string{a + "-" + b} }, c},
		"it names one of those":        {func(r *request) { r.Elsewhere = []string{a}; r.names(a) }, "Conflict"},
		"it names one":                 {func(r *request) { r.pool(six, b); r.names(b) }, b},
		"it names one outside":         {func(r *request) { r.names("198.51.100.1") }, ""},
		"it shares in its namespace":   {func(r *request) { r.has(sibling, a); r.listens(sibling, a); r.names(a) }, a},
		"another namespace claims it":  {func(r *request) { r.has(stranger, a); r.names(a) }, "Conflict"},
		"another namespace retains it": {func(r *request) { r.listens(stranger, a); r.names(a) }, "Conflict"},

		"a Service of one family":            {func(r *request) { r.pool(six, a); r.service(v6) }, six},
		"a Service of both, IPv6 first":      {func(r *request) { r.pool(six, a); r.service(v6, v4) }, six + " " + a},
		"a Service of both, a pool of one":   {func(r *request) { r.service(v6, v4) }, a},
		"a Service of the other family":      {func(r *request) { r.service(v6) }, "Unsupported"},
		"a loadBalancerIP leaves one family": {func(r *request) { r.pool(six, a, b); r.service(v4, v6); r.names(b) }, b + " " + six},

		"the subnet's network address":    {func(r *request) { r.pool("192.0.2.0-192.0.2.9") }, "192.0.2.1"},
		"its broadcast address":           {func(r *request) { r.pool("192.0.2.255") }, "PoolExhausted"},
		"it names that":                   {func(r *request) { r.pool("192.0.2.0/24"); r.names("192.0.2.255") }, "NotAllowed"},
		"the subnet-router anycast":       {func(r *request) { r.pool("2001:db8::/64") }, "2001:db8::1"},
		"a CIDR within the subnet":        {func(r *request) { r.pool("192.0.2.96/28") }, "192.0.2.96"},
		"a CIDR of its own":               {func(r *request) { r.pool("203.0.113.96/28") }, "203.0.113.97"},
		"a /31 of its own":                {func(r *request) { r.pool("203.0.113.96/31") }, "203.0.113.96"},
		"a host's address":                {func(r *request) { r.pool("192.0.2.21-192.0.2.22"); r.Hosts[0].Report.Networks = nil }, "192.0.2.22"},
		"a host's second address":         {func(r *request) { r.hostHas(a + "/24") }, b},
		"a new binding names that":        {func(r *request) { r.hostHas(a + "/32"); r.names(a) }, "NotAllowed"},
		"keepalived's address":            {func(r *request) { r.hostHas(a + "/32"); r.names(a); r.listens(web, a) }, a},
		"which two namespaces listen on":  {func(r *request) { r.names(a); r.listens(stranger, a); r.listens(web, a) }, a},
		"a host's address does not float": {func(r *request) { r.pool("192.0.2.0/24"); r.names("192.0.2.21"); r.listens(web, "192.0.2.21") }, ""},

		"it adopts a balancer":              {func(r *request) { r.listens(web, c) }, c},
		"restored, its balancer has moved":  {func(r *request) { r.has(web, a); r.listens(web, c) }, c},
		"restored, another has its address": {func(r *request) { r.has(web, a); r.listens(sibling, a) }, b},
		"and it names that":                 {func(r *request) { r.has(web, a); r.names(a); r.listens(stranger, a) }, "Conflict"},
		"its sharer reached the host first": {func(r *request) { r.has(web, a); r.claims[sibling] = Claim{ips(a), ips(a)}; r.listens(sibling, a) }, a},
		"a host has missed its last move":   {func(r *request) { r.has(web, b); r.listens(web, a); r.listens(web, b) }, b},

		"a host has yet to list":          {awaitHost, ErrAwaited.Error()},
		"and the binding has a claim":     {func(r *request) { awaitHost(r); r.has(web, b) }, ErrAwaited.Error()},
		"which another host confirms":     {func(r *request) { awaitHost(r); r.has(web, b); r.listens(web, b) }, b},
		"the wait for a host is over":     {func(r *request) { r.Hosts = append(r.Hosts, Host{Name: "b"}) }, a},
		"no host has listed in time":      {func(r *request) { r.Hosts[0].Listed = false }, ErrBlind.Error()},
		"the hosts can announce one more": {filled("198.18.0.0/16", protocol.MaxFloatingAddresses-1), "198.18.4.0"},
		"the hosts can announce no more":  {filled("198.18.0.0/16", protocol.MaxFloatingAddresses), "PoolExhausted"},
		"nor any more of IPv6":            {filled("2001:db8:1::/64", protocol.MaxFloatingIPv6), "PoolExhausted"},
	} {
		r := newRequest()
		test.change(r)
		if got := r.allocate(); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestUsageLeavesOutWhatCannotBeGivenOut(t *testing.T) {
	r := newRequest()
	r.pool("192.0.2.0/24", "2001:db8::/56")
	r.hostHas("192.0.2.100/32")
	r.listens(web, "192.0.2.100", "198.51.100.1")
	p := New(r.Config)
	inUse := p.InUse(ips("192.0.2.7", "203.0.113.1"))
	// IPv4 lacks two ends and the host, and IPv6, with 2^72 addresses, its first and the host.
	const want = "[192.0.2.7 192.0.2.100 203.0.113.1] 253 251 4722366482869645213694"
	usage := p.Usage(inUse)
	if got := fmt.Sprint(inUse, usage["IPv4"].Total, usage["IPv4"].Free, usage["IPv6"].Free); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// TestNoHistoryGivesAnAddressToTwoNamespaces plays bindings that are created, edited, deleted, retained
// and restored from backups. Each allocation is applied at once, as if the hosts took it.
func TestNoHistoryGivesAnAddressToTwoNamespaces(t *testing.T) {
	usable := ips("192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.253", "192.0.2.254")
	nameable := append(ips("192.0.2.0", "192.0.2.255"), usable...)
	for seed := range uint64(200) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRequest()
		r.pool("192.0.2.0/30", "192.0.2.253-192.0.2.255")
		running, backup := map[Owner][]netip.Addr{}, Claims{}
		allocate := func(owner Owner) ([]netip.Addr, error) {
			r.Hosts[0].Balancers = nil
			for owner, addresses := range running {
				r.Hosts[0].Balancers = append(r.Hosts[0].Balancers, Balancer{owner, addresses})
			}
			var spec v1alpha1.LBBindingSpec
			for _, address := range r.claims[owner].Names {
				spec.Addresses = append(spec.Addresses, address.String())
			}
			got, err := New(r.Config).Allocate(owner, &spec, r.claims)
			if again := AddressesOf(&spec, got); err == nil && !slices.Equal(again, got) {
				t.Fatalf("seed %d: a new leader would take %v for %v", seed, again, got)
			}
			return got, err
		}
		for range 100 {
			owner := Owner{Namespace: fmt.Sprint(random.IntN(2)), Name: fmt.Sprint(random.IntN(4))}
			claim := r.claims[owner]
			switch random.IntN(12) {
			case 0, 1:
				delete(running, owner)
				fallthrough
			case 2:
				delete(r.claims, owner)
				continue
			case 3:
				backup = maps.Clone(r.claims)
				continue
			case 4:
				r.claims = maps.Clone(backup)
				continue
			case 5, 6:
				claim.Names = []netip.Addr{nameable[random.IntN(len(nameable))]}
			case 7:
				claim.Names = nil
			}
			r.claims[owner] = claim
			inUse := slices.Concat(slices.Collect(maps.Values(running))...)
			for _, other := range r.claims {
				inUse = append(inUse, other.Has...)
			}
			anyFree := slices.ContainsFunc(usable, func(a netip.Addr) bool { return !slices.Contains(inUse, a) })
			got, err := allocate(owner)
			switch chosen := claim.Names == nil; {
			case err != nil && chosen && (anyFree || running[owner] != nil):
				t.Fatalf("seed %d: %v is refused needlessly: %v", seed, owner, err)
			case err != nil:
				continue
			case len(got) != 1 || !slices.Contains(usable, got[0]):
				t.Fatalf("seed %d: %v gets %v", seed, owner, got)
			case chosen && running[owner] != nil && !slices.Equal(got, running[owner]):
				t.Fatalf("seed %d: the balancer of %v moves from %v to %v", seed, owner, running[owner], got)
			}
			for other, addresses := range running {
				if other.Namespace != owner.Namespace && addresses[0] == got[0] {
					t.Fatalf("seed %d: %v gets %v, on which %v listens", seed, owner, got, other)
				}
			}
			running[owner], r.claims[owner] = got, Claim{got, claim.Names}
			if again, err := allocate(owner); !slices.Equal(again, got) {
				t.Fatalf("seed %d: %v gets %v, and then %v, %v", seed, owner, got, again, err)
			}
		}
	}
}

// filled makes the pool one subnet, whose first addresses are in use.
func filled(subnet string, count int) func(*request) {
	return func(r *request) {
		r.pool(subnet)
		address := netip.MustParsePrefix(subnet).Addr()
		for i := range count {
			address = address.Next()
			r.has(Owner{Name: fmt.Sprint(i)}, address.String())
		}
	}
}
