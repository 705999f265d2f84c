package pool

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var (
	// ErrAwaited means that a host may be about to list a balancer that has the address.
	ErrAwaited = errors.New("waiting for the balancer hosts to list their addresses")
	// ErrBlind means that the wait is over, and that nothing is known of any host's balancers.
	ErrBlind = errors.New("no balancer host answers, so it is unknown which addresses are in use")
)

// Claim is a binding's part in a pool.
type Claim struct {
	// Has are the addresses that it was given, oldest first, as in its status.addresses.
	Has []netip.Addr
	// Names are those of its spec.addresses, whether or not it has them.
	Names []netip.Addr
}

// Claims has the claim of every binding of a provider.
type Claims map[Owner]Claim

// Shared tells whether another binding than owner has an address.
func (c Claims) Shared(owner Owner, address netip.Addr) bool {
	for other, claim := range c {
		if other != owner && slices.Contains(claim.Has, address) {
			return true
		}
	}
	return false
}

// Allocate returns the pool's addresses for a binding's spec: those that it names, and one of each family that
// it leaves to the pool. The caller adds them to the binding's claim before the next call.
//
// The hosts' lists count for more than the claims, which may be from an old backup.
func (p *Pool) Allocate(owner Owner, spec *v1alpha1.LBBindingSpec, claims Claims) ([]netip.Addr, error) {
	has := claims[owner].Has
	families, err := FamiliesToFill(spec, p.ranges, has)
	if err != nil {
		return nil, err
	}
	a := allocation{Pool: p, owner: owner, claims: claims}
	for _, address := range convert.Addresses(spec.Addresses) {
		if p.ranges.Contains(address) || slices.Contains(has, address) {
			if err := a.takeNamed(address); err != nil {
				return nil, err
			}
		}
	}
	for _, family := range families {
		if err := a.takeAny(family); err != nil {
			return nil, err
		}
	}
	return a.taken, nil
}

// FamiliesToFill returns the families in which a spec leaves the choice of an address to the pool.
// Those are the families of ranges, and of the addresses that the binding has.
func FamiliesToFill(spec *v1alpha1.LBBindingSpec, ranges *netipx.IPSet, has []netip.Addr) ([]v1alpha1.IPFamily, error) {
	if spec.Service == nil && len(spec.Addresses) > 0 {
		return nil, nil
	}
	wanted := []v1alpha1.IPFamily{v1alpha1.IPFamilyIPv4, v1alpha1.IPFamilyIPv6}
	if spec.Service != nil && len(spec.Service.IPFamilies) > 0 {
		wanted = spec.Service.IPFamilies
	}
	offered := slices.Clone(has)
	for _, r := range ranges.Ranges() {
		offered = append(offered, r.From())
	}
	named := convert.Addresses(spec.Addresses)
	families := slices.DeleteFunc(slices.Clone(wanted), func(family v1alpha1.IPFamily) bool {
		return slices.ContainsFunc(named, inFamily(family)) || !slices.ContainsFunc(offered, inFamily(family))
	})
	if len(families)+len(named) == 0 && len(offered) > 0 {
		return nil, provider.Unsupported("spec.service.ipFamilies: the pool of the provider %s has no %s address", spec.Provider, wanted[0])
	}
	return families, nil
}

func inFamily(family v1alpha1.IPFamily) func(netip.Addr) bool {
	return func(address netip.Addr) bool { return cidr.FamilyOf(address) == family }
}

// AddressesOf returns those of a binding's addresses that were allocated for a spec. It has more while an edit is not applied.
func AddressesOf(spec *v1alpha1.LBBindingSpec, has []netip.Addr) []netip.Addr {
	addresses := slices.DeleteFunc(convert.Addresses(spec.Addresses), func(a netip.Addr) bool { return !slices.Contains(has, a) })
	families, _ := FamiliesToFill(spec, &netipx.IPSet{}, has) // An error means that there are none.
	for _, family := range families {
		addresses = append(addresses, has[slices.IndexFunc(has, inFamily(family))])
	}
	return addresses
}

// Lost tells whether the hosts run someone else's balancer on an address that a binding has, and not its own.
func (p *Pool) Lost(owner Owner, address netip.Addr, claims Claims) bool {
	return !slices.Contains(p.listed[owner], address) && p.listedForAnother(owner, address, claims)
}

// Confirm returns an error unless a binding may put its balancer on addresses that it has from an earlier leader.
func (p *Pool) Confirm(owner Owner, addresses []netip.Addr, claims Claims) error {
	var unlisted bool
	for _, address := range addresses {
		if p.Lost(owner, address, claims) {
			return provider.Conflict("the address %s now has another binding's balancer; the binding gets a new one once its spec is accepted", address)
		}
		unlisted = unlisted || !slices.Contains(p.listed[owner], address)
	}
	if unlisted {
		return p.checkComplete()
	}
	return nil
}

// listedForAnother overlooks a balancer of the same namespace if either binding asks to share the address.
func (p *Pool) listedForAnother(owner Owner, address netip.Addr, claims Claims) bool {
	return slices.ContainsFunc(p.listers[address], func(other Owner) bool {
		shared := slices.Contains(claims[owner].Names, address) || slices.Contains(claims[other].Names, address)
		return other != owner && (other.Namespace != owner.Namespace || !shared)
	})
}

// InOtherNamespace refuses an address that a binding names. It does not say who has it, which may be another tenant.
func InOtherNamespace(address netip.Addr) error {
	return provider.Conflict("spec.addresses: %s is in use by another namespace, and only bindings of one namespace can share an address", address)
}

// allocation is one call of Allocate.
type allocation struct {
	*Pool
	owner  Owner
	claims Claims
	taken  []netip.Addr
}

func (a *allocation) takeNamed(address netip.Addr) error {
	// A balancer keeps an address that it listens on, whatever that is. This is how one moves from keepalived into a pool.
	if !slices.Contains(a.listed[a.owner], address) {
		if err := a.checkNamed(address); err != nil {
			return err
		}
	}
	a.taken = append(a.taken, address)
	return nil
}

func (a *allocation) checkNamed(address netip.Addr) error {
	if err := a.checkComplete(); err != nil {
		return err
	}
	users, claimed := slices.Clone(a.listers[address]), slices.Contains(a.claims[a.owner].Has, address)
	if !claimed {
		for other, claim := range a.claims {
			if slices.Contains(claim.Has, address) {
				users = append(users, other)
			}
		}
	}
	switch {
	case slices.ContainsFunc(users, func(other Owner) bool { return other.Namespace != a.owner.Namespace }):
		return InOtherNamespace(address)
	case claimed || len(users) > 0:
		return nil
	case a.reserved[address] != "":
		return provider.NotAllowed("spec.addresses: %s is %s", address, a.reserved[address])
	case a.elsewhere.Contains(address):
		return provider.Conflict("spec.addresses: %s belongs to another LBProvider, whose pool overlaps that of %s", address, a.provider)
	}
	return a.checkRoom(a.inUse(), address)
}

func (a *allocation) takeAny(family v1alpha1.IPFamily) error {
	has, listed := a.claims[a.owner].Has, a.listed[a.owner]
	takeFirst := func(candidates []netip.Addr, fits func(netip.Addr) bool) bool {
		i := slices.IndexFunc(candidates, func(address netip.Addr) bool { return cidr.FamilyOf(address) == family && fits(address) })
		if i >= 0 {
			a.taken = append(a.taken, candidates[i])
		}
		return i >= 0
	}
	// The usual case needs only one host's list, so that a host which is down does not hold up a new leader.
	if takeFirst(has, func(address netip.Addr) bool { return slices.Contains(listed, address) }) {
		return nil
	}
	if err := a.checkComplete(); err != nil {
		return err
	}
	// A balancer that is adopted keeps its address, also one that it shares within its namespace.
	if takeFirst(listed, func(address netip.Addr) bool {
		return a.ranges.Contains(address) && !slices.ContainsFunc(a.listers[address], func(other Owner) bool { return other.Namespace != a.owner.Namespace })
	}) || takeFirst(has, func(address netip.Addr) bool { return !a.listedForAnother(a.owner, address, a.claims) }) {
		return nil
	}

	inUse := a.inUse()
	var named []netip.Addr
	for _, claim := range a.claims {
		named = append(named, claim.Names...)
	}
	// An address that a binding names, and has yet to get, goes last.
	free := cidr.Without(a.usable, setOf(inUse))
	for _, r := range slices.Concat(cidr.Without(free, setOf(named)).Ranges(), free.Ranges()) {
		if cidr.FamilyOf(r.From()) == family {
			a.taken = append(a.taken, r.From())
			return a.checkRoom(inUse, r.From())
		}
	}
	return exhausted("the pool of the provider %s has no free %s address; the binding goes on when one is freed or added", a.provider, family)
}

func (p *Pool) checkComplete() error {
	switch {
	case p.awaited:
		return ErrAwaited
	case p.blind:
		return ErrBlind
	}
	return nil
}

func (a *allocation) inUse() []netip.Addr {
	claimed := slices.Clone(a.taken)
	for _, claim := range a.claims {
		claimed = append(claimed, claim.Has...)
	}
	return a.InUse(claimed)
}

func (a *allocation) checkRoom(inUse []netip.Addr, another netip.Addr) error {
	if err := protocol.CheckFloatingCount(append(slices.Clip(inUse), another)); err != nil {
		return exhausted("the provider %s can give out no more: %v", a.provider, err)
	}
	return nil
}

func exhausted(format string, args ...any) error {
	return &provider.RefusedError{Reason: v1alpha1.ReasonPoolExhausted, Message: fmt.Sprintf(format, args...)}
}
