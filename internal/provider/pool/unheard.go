package pool

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Unheard says that one running host gets no heartbeats from another.
type Unheard struct{ By, Host string }

// deafness tells heartbeats that are filtered from those that stop because their host has.
type deafness struct {
	// since has when each pair was first reported. The zero time marks one that has lasted.
	since map[Unheard]time.Time
	// inherited means that the last leader knew of such pairs, so the first reports need not last.
	inherited bool
}

func newDeafness(status *v1alpha1.LBProviderStatus) deafness {
	degraded := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionDegraded)
	return deafness{inherited: degraded != nil && degraded.Reason == v1alpha1.ReasonHostsUnheard}
}

func (d *deafness) update(hosts []Host, now time.Time) (lasting []Unheard, unsettled bool) {
	since := map[Unheard]time.Time{}
	for _, by := range hosts {
		for _, host := range hosts {
			pair := Unheard{by.Name, host.Name}
			first, known := d.since[pair]
			switch {
			case !slices.Contains(by.Report.Unheard, host.Name) || by.Name == host.Name:
				continue
			case known && first.IsZero():
				// It stands while either host restarts.
			case !by.Answers || !host.Answers:
				continue
			case d.inherited || known && by.SeenAt.Sub(first) > settleTime && host.SeenAt.Sub(first) > settleTime:
				first = time.Time{}
			default:
				first, unsettled = cmp.Or(first, now), true
			}
			if since[pair] = first; first.IsZero() {
				lasting = append(lasting, pair)
			}
		}
	}
	d.since = since
	d.inherited = d.inherited && slices.ContainsFunc(hosts, func(h Host) bool { return h.Awaited })
	return lasting, unsettled
}
