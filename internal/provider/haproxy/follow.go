package haproxy

// This file reads the verdicts of HAProxy's health checks as they change, and acts on them.

import (
	"context"
	"errors"
	"maps"
	"os"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// While the log of checks changes, the verdicts are read every busyPeriod. Otherwise only
	// every quietPeriod, for what is not logged: a first check that was missed, or a change by hand.
	busyPeriod  = 200 * time.Millisecond
	quietPeriod = 3 * time.Second
	// fewBalancers is how many are asked about one by one. With more, one command lists every server.
	fewBalancers = 8
)

// lastReading is what came of the last attempt to read the verdicts.
type lastReading struct {
	at     time.Time
	failed bool
	// log is the log of checks just before it.
	log string
}

// followVerdicts reads the verdicts if one may have changed. It is called at each tick.
func (d *driver) followVerdicts(ctx context.Context) {
	// No balancer has a check, and only a rebuild adds one without a load.
	if len(d.verdicts) == 0 && !d.rebuilding {
		return
	}
	// A silent HAProxy would hold up the engine for each timeout.
	if errors.Is(d.failure, os.ErrDeadlineExceeded) {
		return
	}
	if next := d.reading.at.Add(busyPeriod); time.Now().Before(next) {
		d.state.WakeAt(next)
		return
	}
	log, err := d.process.runtime.ask("show events " + checkLog)
	if err == nil && log == d.reading.log && !strings.HasPrefix(log, "No such") && !d.reading.failed && time.Since(d.reading.at) < quietPeriod {
		return
	}
	if d.reading.log = log; !errors.Is(err, os.ErrDeadlineExceeded) {
		err = d.readVerdicts()
	}
	if err != nil && !d.stale {
		klog.FromContext(ctx).V(2).Info("Cannot follow HAProxy's health checks", "err", err)
		d.stale = true
	}
	if d.healthUnsaved {
		// After a failure, the next save tries again and reports it.
		_ = d.saveHealth()
	}
}

func (d *driver) readVerdicts() error {
	d.reading.at = time.Now()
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
	if d.reading.failed != (err != nil) {
		// Observe starts or stops failing.
		d.reading.failed = err != nil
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
			err = errors.Join(d.cutFailed(b), d.followLimit(b))
		}
	}
	return err
}

// followUp returns the steps that a balancer's verdicts call for.
func (d *driver) followUp(b *balancer, live liveServers) (steps []step) {
	known := d.verdicts[b.ID].servers
	for _, s := range b.slots {
		v, l := known[s.key], live.checked(s)
		// successThreshold is for a server that has failed. Otherwise a restart of HAProxy would refuse everyone for several periods.
		passedEnough := v.CheckVerdict == v1alpha1.CheckPending || v.fullStreak(l, &b.check) >= b.check.successThreshold
		if l.down && l.health > 0 && l.result == passed && passedEnough {
			steps = append(steps, step{set(l.key, "health up")})
		} else if live[s.key].exists {
			steps = append(steps, b.checkSteps(s, live)...)
		}
	}
	return steps
}
