package haproxy

// This file works out each server's verdict from what HAProxy says of it.

import (
	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// verdict is what is known of one server's check.
type verdict struct {
	v1alpha1.CheckVerdict
	// message is the reason that Observe last gave. HAProxy forgets it during each check, and at a reload.
	message string
	// streak is how many checks in a row went against the verdict in earlier workers.
	// A new worker counts from nothing, so frequent reloads would keep a threshold from ever being reached.
	streak int
}

// fullStreak returns streak together with the checks of the current worker, whose check is c.
func (v verdict) fullStreak(l liveServer, c *healthCheck) int {
	switch {
	case l.up() && l.result == failed:
		return v.streak + c.successThreshold + c.failureThreshold - 1 - l.health
	case l.down && l.result == passed:
		return v.streak + l.health
	}
	return v.streak
}

// admits reports whether the server may have new connections.
func (v verdict) admits() bool {
	return v.CheckVerdict == v1alpha1.CheckPassing || v.CheckVerdict == v1alpha1.CheckUnchecked
}

// next returns the verdict that follows v, given the server that is checked. HAProxy's state
// alone does not tell it: a server that has yet to be checked is up or down like any other.
func (v verdict) next(l liveServer) verdict {
	is := func(check v1alpha1.CheckVerdict) verdict { return verdict{CheckVerdict: check} }
	switch {
	case l.exists && !l.hasCheck && l.weight > 0:
		// A check is about to be added.
		return is(v1alpha1.CheckUnchecked)
	case l.exists && !l.hasCheck:
		return is(v1alpha1.CheckPending)
	case l.up() && l.result != passed && v.admits():
		return v
	case l.up() && l.result == noResult:
		return is(v1alpha1.CheckUnchecked)
	case l.up():
		return is(v1alpha1.CheckPassing)
	case v.CheckVerdict == v1alpha1.CheckFailing:
		if l.result == failed {
			v.streak = 0
		}
		return v
	case l.result == failed:
		return is(v1alpha1.CheckFailing)
	case v.CheckVerdict == "" && l.result == passed && l.ageSeconds > 1:
		// It failed before this process started, and has not reached successThreshold.
		return is(v1alpha1.CheckFailing)
	}
	return is(v1alpha1.CheckPending)
}

// checked returns the server whose check speaks for a slot.
func (live liveServers) checked(s slot) liveServer {
	if l := live[s.key]; !l.outOfDate() {
		return l
	}
	return live[s.standIn]
}

// verdicts is those of one balancer's listed servers.
type verdicts struct {
	ref     provider.Ref
	servers map[serverKey]verdict
}

// record updates the verdicts of a balancer that has a check. If one has changed, it tells the watchers and returns true.
func (d *driver) record(b *balancer, live liveServers) (changed bool) {
	known := d.verdicts[b.ID].servers
	if known == nil {
		known = map[serverKey]verdict{}
		d.verdicts[b.ID] = verdicts{b.Ref, known}
	}
	listed := 0
	for _, s := range b.slots {
		if s.State == hostlb.Unlisted {
			continue
		}
		listed++
		last := known[s.key]
		if next := last.next(live.checked(s)); next != last {
			known[s.key], changed = next, changed || next.CheckVerdict != last.CheckVerdict
		}
	}
	if len(known) > listed {
		kept := make(map[serverKey]verdict, listed)
		for _, s := range b.slots {
			if s.State != hostlb.Unlisted {
				kept[s.key] = known[s.key]
			}
		}
		d.verdicts[b.ID] = verdicts{b.Ref, kept}
	}
	if changed {
		d.healthUnsaved = true
		d.state.VerdictChanged(b.Ref)
	}
	return changed
}

// withChecks returns the balancers that have a health check and are not parked.
func (all balancers) withChecks() (checked []*balancer) {
	for _, b := range all {
		if b.runsChecks() {
			checked = append(checked, b)
		}
	}
	return checked
}

func (b *balancer) runsChecks() bool { return b.Spec.HealthCheck != nil && b.Parked == nil }
