// Package pool decides which binding gets which address of an LBProvider's pool (allocate.go), and
// what the hosts' reports say of each address (tracker.go). It does no I/O and reads no clock.
package pool

import (
	"maps"
	"math/big"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Owner names a binding, or a balancer by the binding that it has, had or will have. A balancer's
// ID would not do: one from a bootstrap file has another until it is adopted.
type Owner = types.NamespacedName

// Source is a provider's pool, as it changes during a term.
type Source interface {
	// Pool includes every call that a host has answered so far.
	Pool() *Pool
	// Holdings takes no lock.
	Holdings() *Holdings
	// OnChange sets a function to call after either may have changed.
	OnChange(func())
}

// Host is what the leader knows of one balancer host's addresses. Its slices are never changed.
type Host struct {
	Name    string
	Drained bool

	// Listed means that the host has told its Balancers and its networks in this term. Until
	// then it is Awaited, for a limited time.
	Listed, Awaited bool
	Balancers       []Balancer

	// Report is its last. Answers means that it is still current, as far as the leader can tell.
	Report  protocol.AddressesReply
	Answers bool
	// SeenAt is the last time at which the host is known to have been running.
	SeenAt time.Time
	// Unable, if set, says why the host announces nothing although it answers.
	Unable string
}

// Balancer is one that a host runs, with the addresses in its spec.
type Balancer struct {
	Owner     Owner
	Addresses []netip.Addr
}

// Config is what a Pool is made from.
type Config struct {
	Provider string
	// Entries are the LBProvider's spec.addresses.
	Entries []string
	// Elsewhere has the entries and addresses that other providers have the better right to.
	Elsewhere []string
	// HostAddresses are those of the balancer hosts' PeerEndpoints.
	HostAddresses []netip.Addr
	Hosts         []Host
}

// Pool is a snapshot of a provider's pool and of the balancers on its hosts. It is immutable.
type Pool struct {
	provider string
	// ranges has the entries, less the addresses at which hosts are registered.
	ranges *netipx.IPSet
	// usable is ranges, less what is reserved or elsewhere.
	usable, elsewhere *netipx.IPSet
	// reserved says what each address is that must not be given out.
	reserved map[netip.Addr]string

	// listed has the addresses of each balancer, on any host, and listers the reverse.
	listed  map[Owner][]netip.Addr
	listers map[netip.Addr][]Owner
	// awaited means that a host may yet list more, and blind that there are hosts and none has listed.
	awaited, blind bool
}

// New makes a Pool.
func New(config Config) *Pool {
	p := &Pool{
		provider: config.Provider, elsewhere: cidr.SetOf(config.Elsewhere), reserved: map[netip.Addr]string{},
		listed: map[Owner][]netip.Addr{}, listers: map[netip.Addr][]Owner{}, blind: len(config.Hosts) > 0,
	}
	var networks []netip.Prefix
	for _, host := range config.Hosts {
		p.awaited, p.blind = p.awaited || host.Awaited, p.blind && !host.Listed
		networks = append(networks, host.Report.Networks...)
		for _, balancer := range host.Balancers {
			p.list(balancer)
		}
	}
	for _, network := range networks {
		p.reserved[network.Addr()] = "a balancer host's own address"
		p.reserveEnds(network)
	}
	for _, entry := range config.Entries {
		// A CIDR within a host's subnet is only a list of addresses. Any other is a subnet itself.
		prefix, err := netip.ParsePrefix(entry)
		if err == nil && !slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Bits() < prefix.Bits() && n.Contains(prefix.Addr()) }) {
			p.reserveEnds(prefix)
		}
	}
	p.ranges = cidr.Without(cidr.SetOf(config.Entries), setOf(config.HostAddresses))
	p.usable = cidr.Without(cidr.Without(p.ranges, p.elsewhere), setOf(slices.Collect(maps.Keys(p.reserved))))
	return p
}

func (p *Pool) list(balancer Balancer) {
	for _, address := range balancer.Addresses {
		if !slices.Contains(p.listed[balancer.Owner], address) {
			p.listed[balancer.Owner] = append(p.listed[balancer.Owner], address)
			p.listers[address] = append(p.listers[address], balancer.Owner)
		}
	}
}

// reserveEnds reserves a subnet's special addresses. One of two addresses or fewer has none (RFC 3021, RFC 6164).
func (p *Pool) reserveEnds(subnet netip.Prefix) {
	switch subnet = subnet.Masked(); {
	case subnet.Addr().BitLen()-subnet.Bits() < 2:
	case subnet.Addr().Is4():
		p.reserved[subnet.Addr()] = "the network address of " + subnet.String()
		p.reserved[netipx.PrefixLastIP(subnet)] = "the broadcast address of " + subnet.String()
	default:
		p.reserved[subnet.Addr()] = "the subnet-router anycast address of " + subnet.String()
	}
}

// Complete tells whether the hosts have listed their balancers, as far as they are going to.
func (p *Pool) Complete() bool { return !p.awaited && !p.blind }

// InUse returns, in order, the claimed addresses and those of the pool on which a balancer listens.
func (p *Pool) InUse(claimed []netip.Addr) []netip.Addr {
	used := slices.Clone(claimed)
	for address := range p.listers {
		if p.ranges.Contains(address) {
			used = append(used, address)
		}
	}
	slices.SortFunc(used, netip.Addr.Compare)
	return slices.Compact(used)
}

// Usage counts a pool's addresses of one family. An IPv6 pool can have more than fit in an int64.
type Usage struct{ Total, Free *big.Int }

// Usage returns the counts of each family that the pool has. inUse is from InUse.
func (p *Pool) Usage(inUse []netip.Addr) map[v1alpha1.IPFamily]Usage {
	usage := map[v1alpha1.IPFamily]Usage{}
	for _, r := range p.ranges.Ranges() {
		usage[cidr.FamilyOf(r.From())] = Usage{new(big.Int), new(big.Int)}
	}
	for _, r := range cidr.Without(p.usable, setOf(inUse)).Ranges() {
		count := new(big.Int).Sub(new(big.Int).SetBytes(r.To().AsSlice()), new(big.Int).SetBytes(r.From().AsSlice()))
		count.Add(count, big.NewInt(1))
		u := usage[cidr.FamilyOf(r.From())]
		u.Total.Add(u.Total, count)
		u.Free.Add(u.Free, count)
	}
	for _, address := range inUse {
		if u := usage[cidr.FamilyOf(address)]; p.ranges.Contains(address) {
			u.Total.Add(u.Total, big.NewInt(1))
		}
	}
	return usage
}

func setOf(addresses []netip.Addr) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	for _, address := range addresses {
		builder.Add(address)
	}
	set, _ := builder.IPSet() // It leaves out an invalid address.
	return set
}
