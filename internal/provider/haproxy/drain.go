package haproxy

import (
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// noSuchServer is HAProxy's replies about a server that only old workers have.
var noSuchServer = []string{"No such server", "No such backend"}

// Connected counts the connections in old workers too.
func (d *driver) Connected(b *balancer) ([]string, error) {
	busy, err := d.busyServers(b, sync.OnceValue(func() sets.Set[serverKey] {
		all := make(sets.Set[serverKey], len(b.slots))
		for _, s := range b.slots {
			all.Insert(s.key)
		}
		return all
	}))
	if err != nil {
		return nil, fmt.Errorf("count HAProxy's connections: %w", err)
	}
	var names []string
	for _, s := range b.slots {
		if busy.Has(s.key) {
			names = append(names, s.Backend)
		}
	}
	return names, nil
}

// busyServers returns those of the balancer's servers that have connections in the current worker,
// and those of wanted that have some in an old one. It calls wanted only if an old worker has sessions.
func (d *driver) busyServers(b *balancer, wanted func() sets.Set[serverKey]) (sets.Set[serverKey], error) {
	busy, err := d.process.busyServers(b)
	if err != nil {
		return nil, err
	}
	// Old workers are slow to ask, so they are asked only about the servers that are left.
	return busy, d.oldWorkers.visit(
		func(_ int, key serverKey) bool { return !busy.Has(key) && wanted().Has(key) },
		func(_ int, key serverKey, _ []string) error {
			busy.Insert(key)
			return nil
		})
}

func (d *driver) Sweep(b *balancer, drains []hostlb.Drain) ([]hostlb.Server, error) {
	cutErr := d.cutFailed(b)
	drained, err := d.endDrains(b, drains)
	if err = errors.Join(cutErr, err, d.followLimit(b)); err != nil {
		d.stale = true
	}
	return drained, err
}

// cutFailed ends those connections to a failed backend that HAProxy does not end itself, since
// no check runs where they are: in old workers, and on a server that the first release replaced.
func (d *driver) cutFailed(b *balancer) (err error) {
	if !b.runsChecks() || b.Spec.KeepsFailedConnections() || len(d.oldWorkers.listings)+len(b.replaced) == 0 {
		return nil
	}
	failing := sets.New[serverKey]()
	for _, s := range b.slots {
		if s.CutsOnFailedCheck() && d.verdicts[b.ID].servers[s.key].CheckVerdict == v1alpha1.CheckFailing {
			failing.Insert(s.key)
		}
	}
	for old, current := range b.replaced {
		if failing.Has(current) {
			failing.Insert(old)
			err = errors.Join(err, d.process.cut(old))
		}
	}
	return errors.Join(err, d.oldWorkers.cut(failing))
}

func (d *driver) endDrains(b *balancer, drains []hostlb.Drain) (drained []hostlb.Server, err error) {
	if len(drains) == 0 {
		return nil, nil
	}
	draining, overdue := sets.New[serverKey](), sets.New[serverKey]()
	for _, drain := range drains {
		draining.Insert(b.key(&drain.Server))
	}
	busy, err := d.busyServers(b, func() sets.Set[serverKey] { return draining })
	if err != nil {
		return nil, err
	}
	for _, drain := range drains {
		switch key := b.key(&drain.Server); {
		case busy.Has(key) && drain.Overdue:
			// The drain ends at a later sweep, once the connections are seen to be gone.
			overdue.Insert(key)
			if err := d.process.cut(b.withTwin(key)...); err != nil {
				return nil, err
			}
		case busy.Has(key):
		case drain.State != hostlb.Unlisted:
			drained = append(drained, drain.Server)
		default:
			if err := d.process.remove(b.withTwin(key)...); err == nil {
				drained = append(drained, drain.Server)
			} else if !errors.Is(err, errRefused) {
				return nil, err
			}
		}
	}
	return drained, d.oldWorkers.cut(overdue)
}

// cut ends the servers' connections in the current worker.
func (p *process) cut(servers ...serverKey) error {
	for _, key := range servers {
		if err := p.runtime.do("shutdown sessions server "+key.String(), noSuchServer...); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes servers from the current worker, which refuses while any connection lingers.
func (p *process) remove(servers ...serverKey) error {
	for _, key := range servers {
		if err := p.runtime.doStep(deletion(key), append([]string{"Server deleted"}, noSuchServer...)); err != nil {
			return err
		}
	}
	return nil
}
