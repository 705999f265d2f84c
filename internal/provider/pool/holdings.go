package pool

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Holdings say who holds each address that is in use. They are immutable.
type Holdings struct {
	// Announced means that the hosts are to hold the addresses. Otherwise that is another program's job.
	Announced bool
	Addresses map[netip.Addr]Holding
	// Unserved has the balancers that share an address, and that its holder does not run.
	Unserved sets.Set[Use]
}

// Holding is what status shows of one address.
type Holding struct {
	Holders []string
	Problem
}

// Problem is the reason and message of a condition. It is zero if nothing is wrong.
type Problem struct{ Reason, Message string }

// Reach says whether clients can reach a balancer at its addresses. It is zero if all is well.
type Reach struct {
	Problem
	// None means that no host that runs the balancer holds any of them.
	None bool
	// Pending means that one is so new that a host may be about to take it.
	Pending bool
}

// ReachOf judges the floating addresses of one balancer. Its Problem is that of the first with no holder, if there is one.
func (h *Holdings) ReachOf(owner Owner, addresses []netip.Addr) Reach {
	var unheld, flawed, pending Problem
	anyHeld := false
	for _, address := range addresses {
		holding := h.Addresses[address]
		if h.Unserved.Has(Use{owner, address}) {
			unheld = cmp.Or(unheld, Problem{v1alpha1.ReasonAddressNotHeld, fmt.Sprintf(
				"%s is held by %s, where this balancer does not run. Mend that, or drain the host.", address, strings.Join(holding.Holders, " and "))})
			continue
		}
		held := len(holding.Holders) > 0 || !h.Announced
		anyHeld = anyHeld || held
		switch {
		case held && holding.Reason != "":
			flawed = cmp.Or(flawed, Problem{holding.Reason, fmt.Sprintf("%s: %s", address, holding.Message)})
		case held:
		case holding.Reason != "":
			unheld = cmp.Or(unheld, Problem{holding.Reason, fmt.Sprintf("No host holds %s. %s", address, holding.Message)})
		default:
			pending = cmp.Or(pending, Problem{v1alpha1.ReasonPending, fmt.Sprintf("Waiting for a host to take %s.", address)})
		}
	}
	if pending.Reason != "" {
		return Reach{Problem: pending, Pending: true}
	}
	return Reach{Problem: cmp.Or(unheld, flawed), None: len(addresses) > 0 && !anyHeld}
}
