package haproxy

// This file follows the verdicts of HAProxy's health checks.

import (
	"context"
	"errors"
	"maps"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// verdictPeriod is how often the verdicts are read.
	verdictPeriod = 200 * time.Millisecond
	// fewBalancers is how many are asked about one by one. With more, one command lists every server.
	fewBalancers = 8
)

// verdict is what is known of one server's check.
type verdict struct {
	v1alpha1.CheckVerdict
	// message is the reason that Observe last gave. HAProxy forgets it during each check, and at a reload.
	message string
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

// record updates the verdicts of a balancer that has a check, and reports whether one has changed.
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
		if last := known[s.key]; last.next(live.checked(s)) != last {
			known[s.key], changed = last.next(live.checked(s)), true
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

// followVerdicts reads the verdicts if that is due, and acts on them.
func (d *driver) followVerdicts(ctx context.Context) {
	// A silent HAProxy would hold up the engine for each timeout.
	if now := time.Now(); !now.Before(d.verdictsAt) && !errors.Is(d.failure, os.ErrDeadlineExceeded) {
		d.verdictsAt = now.Add(verdictPeriod)
		if err := d.readVerdicts(); err != nil && !d.stale {
			klog.FromContext(ctx).V(2).Info("Cannot follow HAProxy's health checks", "err", err)
			d.stale = true
		}
		if d.healthUnsaved {
			// After a failure, the next save tries again and reports it.
			_ = d.saveHealth()
		}
	}
	if len(d.verdicts) > 0 && time.Now().Before(d.verdictsAt) {
		d.state.WakeAt(d.verdictsAt)
	}
}

func (d *driver) readVerdicts() error {
	all := balancers(d.state.All())
	maps.DeleteFunc(d.verdicts, func(id string, v verdicts) bool {
		b, exists := all[id]
		if exists && !b.runsChecks() {
			d.state.VerdictChanged(v.ref)
		}
		return !exists || !b.runsChecks()
	})
	checked := all.withChecks()
	read := d.process.allServers
	if len(checked) <= fewBalancers {
		read = func() (liveServers, error) { return d.process.servers(checked...) }
	}
	live, err := read()
	if unreadable := err != nil; unreadable != d.verdictsUnreadable {
		// Observe starts or stops failing.
		d.verdictsUnreadable = unreadable
		for _, b := range checked {
			d.state.VerdictChanged(b.Ref)
		}
	}
	if err != nil {
		return err
	}
	for _, b := range checked {
		changed := d.record(b, live)
		if d.stale || err != nil {
			continue
		}
		if err = d.process.runtime.run(d.followUp(b, live)); err == nil && changed {
			err = d.cutFailed(b)
		}
	}
	return err
}

// followUp returns the steps that a balancer's verdicts call for.
func (d *driver) followUp(b *balancer, live liveServers) (steps []step) {
	known := d.verdicts[b.ID].servers
	for _, s := range b.slots {
		if l := live.checked(s); l.down && l.health > 0 && l.result == passed && known[s.key].CheckVerdict == v1alpha1.CheckPending {
			// successThreshold is for a server that has failed. Otherwise a restart of HAProxy would refuse everyone for several periods.
			steps = append(steps, step{set(l.key, "health up")})
		} else if live[s.key].exists {
			steps = append(steps, b.checkSteps(s, live)...)
		}
	}
	return steps
}
