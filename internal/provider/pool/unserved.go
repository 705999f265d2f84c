package pool

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Use is one balancer at one of its addresses.
type Use struct {
	Owner   Owner
	Address netip.Addr
}

// updateUnserved returns the uses that no holder of the address has run for settleTime.
func (t *Tracker) updateUnserved(o Observation, holdings map[netip.Addr]Holding, now time.Time) (lasting sets.Set[Use], unsettled bool) {
	before := t.unservedSince
	t.unservedSince, lasting = map[Use]time.Time{}, sets.New[Use]()
	for use := range unservedUses(o, holdings) {
		t.unservedSince[use] = cmp.Or(before[use], now)
		if now.Sub(t.unservedSince[use]) >= settleTime {
			lasting.Insert(use)
		}
	}
	return lasting, len(lasting) < len(t.unservedSince)
}

// unservedUses looks only at shared addresses: a host holds one as long as it runs any of its balancers.
func unservedUses(o Observation, holdings map[netip.Addr]Holding) sets.Set[Use] {
	uses := sets.New[Use]()
	isListed := func(name string) bool {
		return slices.ContainsFunc(o.Hosts, func(h Host) bool { return h.Name == name && h.Listed })
	}
	for address, owners := range o.Pool.listers {
		holders := holdings[address].Holders
		if len(owners) < 2 || len(holders) == 0 || slices.ContainsFunc(holders, func(name string) bool { return !isListed(name) }) {
			continue
		}
		for _, owner := range owners {
			uses.Insert(Use{owner, address})
		}
	}
	for _, h := range o.Hosts {
		for _, balancer := range h.Balancers {
			for _, address := range balancer.Addresses {
				if slices.Contains(holdings[address].Holders, h.Name) {
					uses.Delete(Use{balancer.Owner, address})
				}
			}
		}
	}
	return uses
}
