package announce

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// reportPeriod is how often a report is made while no address comes or goes.
const reportPeriod = 100 * time.Millisecond

func (l *loop) reportIfDue(moved bool) {
	now := time.Now()
	if !moved && now.Sub(l.reportedAt) < reportPeriod {
		return
	}
	l.reportedAt = now
	report := &Report{Networks: l.networks, Unheard: l.rule.Unheard()}
	for _, ip := range slices.SortedFunc(maps.Keys(l.placements), netip.Addr.Compare) {
		finding, p := l.rule.Finding(now, ip), l.placements[ip].problem
		if f, failed := l.failures[ip]; failed {
			p = f.problem
		}
		_, held := l.held[ip]
		r := AddressReport{IP: ip, Held: held || l.placements[ip].addedByOther && !l.current.DataPlaneDown, HeldBy: finding.HeldBy}
		switch {
		case finding.Stranger == rule.MAC{}:
		case held:
			p = newProblem(v1alpha1.ReasonAddressInUse, "the machine with the MAC %s answers for %s too, and may draw its clients", finding.Stranger, ip)
		default:
			r.AnsweredBy = finding.Stranger.String()
		}
		r.Reason, r.Message = p.reason, p.message
		report.Addresses = append(report.Addresses, r)
	}
	before, _ := l.Report()
	l.logNews(before, report)
	l.publish(report)
}

// logNews matters most on a host with no server, which has no status.
func (l *loop) logNews(before, after *Report) {
	if before == nil {
		before = &Report{Unheard: after.Unheard}
	}
	if !slices.Equal(before.Unheard, after.Unheard) {
		l.logger.Info("The hosts that are heard have changed", "unheard", after.Unheard)
	}
	known := make(map[netip.Addr]AddressReport, len(before.Addresses))
	for _, r := range before.Addresses {
		known[r.IP] = r
	}
	answered := map[string][]netip.Addr{}
	for _, r := range after.Addresses {
		if r.Message != "" && r.Message != known[r.IP].Message {
			l.logger.Error(nil, "An address has a problem on this host", "address", r.IP, "reason", r.Reason, "message", r.Message)
		}
		if r.AnsweredBy != "" && r.AnsweredBy != known[r.IP].AnsweredBy {
			answered[r.AnsweredBy] = append(answered[r.AnsweredBy], r.IP)
		}
	}
	for mac, addresses := range answered {
		l.logger.Info("Another machine answers for addresses; standing by", "mac", mac, "addresses", addresses)
	}
}
