package pool

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// settleTime is how long a problem must last, or be gone, before it shows. A failover or a restart is over sooner.
	settleTime = 3 * time.Second
	// silenceTime takes its place while no host answers, which says nothing about their addresses.
	silenceTime = 10 * time.Second
	// maxMessage lets the status of a full pool fit in etcd with a problem on every address.
	maxMessage = 512
)

var notInPool = Problem{v1alpha1.ReasonAddressNotInPool, "It was taken out of the pool while in use. Put it back, or move its binding to another address."}

// Tracker turns the hosts' reports into Holdings that do not flap. It serves one provider for one term.
type Tracker struct {
	addresses map[netip.Addr]*tracked
	deafness  deafness
	// unservedSince has the uses that are in Holdings.Unserved, or will be if they last.
	unservedSince map[Use]time.Time
}

type tracked struct {
	shown Holding
	// differsSince is when the reports began to differ from what is shown, or zero.
	differsSince time.Time
	// patience is how long they must differ.
	patience time.Duration
	// claimedSince has, for each host that says it holds the address, when it first did.
	claimedSince map[string]time.Time
	// lastHolder is the last host that was the only holder.
	lastHolder string
}

// Observation is what a Tracker is told.
type Observation struct {
	Mode v1alpha1.AnnounceMode
	Pool *Pool
	// Claimed are the addresses in the bindings' status.
	Claimed []netip.Addr
	// Hosts is in order of name.
	Hosts []Host
}

// Move is the passing of a Layer2 address from one host to another.
type Move struct{ From, To string }

// Result is what a Tracker makes of an Observation.
type Result struct {
	Holdings
	// InUse has the keys of Holdings.Addresses, in order.
	InUse []netip.Addr
	// Moves has the addresses that have moved since the last Result.
	Moves map[Move][]netip.Addr
	// Unheard is in order.
	Unheard []Unheard
	// Unsettled means that time alone may change the result, so that Observe must soon be called again.
	Unsettled bool
}

// NewTracker picks up from the status that the last leader wrote.
func NewTracker(status *v1alpha1.LBProviderStatus) *Tracker {
	t := &Tracker{addresses: map[netip.Addr]*tracked{}, deafness: newDeafness(status)}
	if status.Pool == nil {
		return t
	}
	for _, shown := range status.Pool.Addresses {
		address, _ := netip.ParseAddr(shown.IP) // Validation has seen to it.
		a := &tracked{shown: Holding{shown.Holders, Problem{shown.Reason, shown.Message}}}
		if len(shown.Holders) == 1 {
			a.lastHolder = shown.Holders[0]
		}
		t.addresses[address] = a
	}
	return t
}

// Holdings returns what is shown before the first call of Observe.
func (t *Tracker) Holdings(mode v1alpha1.AnnounceMode) Holdings {
	h := Holdings{Announced: mode != "", Addresses: map[netip.Addr]Holding{}}
	for address, a := range t.addresses {
		h.Addresses[address] = a.shown
	}
	return h
}

// Observe takes the latest of everything.
func (t *Tracker) Observe(o Observation, now time.Time) Result {
	if !o.Pool.Complete() {
		// A host may yet list the balancers that have no binding.
		o.Claimed = slices.AppendSeq(slices.Clone(o.Claimed), maps.Keys(t.addresses))
	}
	r := Result{
		Holdings: Holdings{Announced: o.Mode != "", Addresses: map[netip.Addr]Holding{}},
		InUse:    o.Pool.InUse(o.Claimed), Moves: map[Move][]netip.Addr{},
	}
	hosts := indexReports(o.Hosts)
	before := t.addresses
	t.addresses = make(map[netip.Addr]*tracked, len(r.InUse))
	for _, address := range r.InUse {
		a := cmp.Or(before[address], &tracked{})
		// It is no fault that nobody holds an address on which no balancer listens, as when its binding
		// is refused. Until the hosts have listed theirs, what is shown tells whether one does.
		served := len(o.Pool.listers[address]) > 0 || !o.Pool.Complete() && (len(a.shown.Holders) > 0 || a.shown.Reason != "")
		if !r.Announced || !served {
			a = &tracked{}
		} else {
			if a.shown.Reason == notInPool.Reason {
				// The last leader showed it. It does not depend on the reports, and is added below.
				a.shown.Problem = Problem{}
			}
			r.Unsettled = a.update(address, o.Mode, hosts, now) || r.Unsettled
		}
		t.addresses[address] = a
		if holders := a.shown.Holders; o.Mode != v1alpha1.AnnounceLayer2 {
			a.lastHolder = ""
		} else if len(holders) == 1 {
			if move := (Move{a.lastHolder, holders[0]}); move.From != "" && move.From != move.To {
				r.Moves[move] = append(r.Moves[move], address)
			}
			a.lastHolder = holders[0]
		}
		shown := a.shown
		if shown.Reason == "" && !o.Pool.ranges.Contains(address) && (len(shown.Holders) > 0 || !r.Announced) {
			shown.Problem = notInPool
		}
		r.Addresses[address] = shown
	}
	if !r.Announced {
		o.Hosts = nil
	}
	unheard, hearingUnsettled := t.deafness.update(o.Hosts, now)
	unserved, servingUnsettled := t.updateUnserved(o, r.Addresses, now)
	r.Unheard, r.Unserved, r.Unsettled = unheard, unserved, r.Unsettled || hearingUnsettled || servingUnsettled
	return r
}

// reporter is a host, with its report by address. That is empty unless the host answers.
type reporter struct {
	*Host
	reports map[netip.Addr]protocol.AddressReport
}

func indexReports(hosts []Host) []reporter {
	reporters := make([]reporter, len(hosts))
	for i := range hosts {
		reporters[i] = reporter{&hosts[i], map[netip.Addr]protocol.AddressReport{}}
		if hosts[i].Answers {
			for _, report := range hosts[i].Report.Addresses {
				reporters[i].reports[report.IP] = report
			}
		}
	}
	return reporters
}

// update shows a new holder at once, and any other change once it has lasted.
func (a *tracked) update(address netip.Addr, mode v1alpha1.AnnounceMode, hosts []reporter, now time.Time) (unsettled bool) {
	holders, unsettled := a.holders(address, mode, hosts, now)
	seen := Holding{holders, problemOf(address, mode, holders, hosts)}
	seen.Message = bounds.Clip(seen.Message, maxMessage)
	if len(holders) > 0 {
		if len(a.shown.Holders) == 0 && a.shown.Reason != seen.Reason {
			// The problem that is shown was why nobody held the address.
			a.shown.Problem, a.differsSince = Problem{}, time.Time{}
		}
		a.shown.Holders = holders
	}
	patience := settleTime
	if !slices.ContainsFunc(hosts, func(h reporter) bool { return h.Answers }) {
		patience = silenceTime
	}
	if a.patience != patience {
		a.patience, a.differsSince = patience, time.Time{}
	}
	if seen.Reason != a.shown.Reason || len(holders) != len(a.shown.Holders) {
		if a.differsSince = cmp.Or(a.differsSince, now); now.Sub(a.differsSince) < patience {
			return true
		}
	}
	a.shown, a.differsSince = seen, time.Time{}
	return unsettled
}

// holders returns the hosts that have the address now, in order.
func (a *tracked) holders(address netip.Addr, mode v1alpha1.AnnounceMode, hosts []reporter, now time.Time) (holders []string, unsettled bool) {
	claimedSince := map[string]time.Time{}
	var newest time.Time
	for _, h := range hosts {
		if h.reports[address].Held {
			if claimedSince[h.Name] = cmp.Or(a.claimedSince[h.Name], now); claimedSince[h.Name].After(newest) {
				newest = claimedSince[h.Name]
			}
		}
	}
	a.claimedSince = claimedSince

	routed := mode == v1alpha1.AnnounceRouted
	for _, h := range hosts {
		since, claims := claimedSince[h.Name]
		switch {
		case claims && !routed && since.Before(newest) && !h.SeenAt.After(newest):
			// It takes the leader seconds to notice that a host is lost. Until then its last report stands.
			unsettled = true
		case claims:
			holders = append(holders, h.Name)
		case !routed && len(claimedSince) > 0:
		case slices.ContainsFunc(hosts, func(other reporter) bool { return other.reports[address].HeldBy == h.Name }):
			holders = append(holders, h.Name)
		case h.Answers || !slices.Contains(a.shown.Holders, h.Name):
		case slices.ContainsFunc(hosts, func(other reporter) bool { return other.hears(h.Name) }):
			// Only the leader is cut off from it.
			holders = append(holders, h.Name)
		case routed && now.Sub(h.SeenAt) < settleTime:
			// It may be restarting.
			holders, unsettled = append(holders, h.Name), true
		}
	}
	if !routed && len(claimedSince) == 0 && len(holders) > 1 {
		// These are second-hand, and may be of different moments.
		return nil, unsettled
	}
	return holders, unsettled
}

func (h reporter) hears(name string) bool {
	return h.Answers && h.Unable == "" && !slices.Contains(h.Report.Unheard, name)
}

// problemOf returns the most serious of what the reports show.
func problemOf(address netip.Addr, mode v1alpha1.AnnounceMode, holders []string, hosts []reporter) Problem {
	if mode == v1alpha1.AnnounceLayer2 && len(holders) > 1 {
		return Problem{v1alpha1.ReasonSeveralHolders, "It is on " + strings.Join(holders, " and ") + " at once. Check that they are on one network segment."}
	}
	var first Problem
	var affected []string
	anyAnswers := false
	for _, h := range hosts {
		report := h.reports[address]
		if len(holders) == 0 && report.AnsweredBy != "" {
			return Problem{v1alpha1.ReasonAddressInUse, "Another machine, with the MAC address " + report.AnsweredBy + ", answers for it."}
		}
		if h.Unable != "" && h.Answers {
			report.Reason, report.Message = v1alpha1.ReasonCannotAnnounce, h.Unable
		}
		anyAnswers = anyAnswers || h.Answers
		// A drained host is not expected to take over.
		if report.Reason == "" || h.Drained && !report.Held {
			continue
		}
		if first = cmp.Or(first, Problem{report.Reason, cmp.Or(report.Message, report.Reason)}); report.Reason == first.Reason {
			affected = append(affected, h.Name)
		}
	}
	switch {
	case len(affected) > 1:
		return Problem{first.Reason, "On " + affected[0] + ", and likewise on " + strings.Join(affected[1:], ", ") + ": " + first.Message}
	case len(affected) > 0:
		return Problem{first.Reason, "On " + affected[0] + ": " + first.Message}
	case len(holders) > 0:
		return Problem{}
	case !anyAnswers:
		return Problem{v1alpha1.ReasonAddressNotHeld, "No host answers the leader, so none is known to have it."}
	}
	return Problem{v1alpha1.ReasonAddressNotHeld, "No host that answers has taken it. Check that one is ready, not drained, and runs its balancer."}
}
