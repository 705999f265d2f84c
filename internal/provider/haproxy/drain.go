package haproxy

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// noSuchServer is HAProxy's replies about a server that only old workers have.
var noSuchServer = []string{"No such server", "No such backend"}

// Connected counts the connections in old workers too.
func (d *driver) Connected(b *balancer) ([]string, error) {
	keys := make([]serverKey, len(b.Servers))
	for i := range b.Servers {
		keys[i] = b.key(&b.Servers[i])
	}
	busy, err := d.busy(b, keys)
	if err != nil {
		return nil, fmt.Errorf("count HAProxy's connections: %w", err)
	}
	var names []string
	for i, key := range keys {
		if busy.Has(key) {
			names = append(names, b.Servers[i].Backend)
		}
	}
	return names, nil
}

// busy returns those of a balancer's servers that have connections in any worker.
func (d *driver) busy(b *balancer, servers []serverKey) (sets.Set[serverKey], error) {
	// Old workers are slow to ask, so they are asked only about the servers that are idle in the current one.
	idle := sets.New(servers...)
	if b.Parked == nil {
		rows, err := d.process.stats(b, statServers)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			if row.busy {
				idle.Delete(row.key)
			}
		}
	}
	err := d.oldWorkers.removeBusy(idle)
	return sets.New(servers...).Difference(idle), err
}

func (d *driver) Sweep(b *balancer, drains []hostlb.Drain) ([]hostlb.Server, error) {
	cutErr := d.cutFailed(b)
	drained, err := d.endDrains(b, drains)
	if err = errors.Join(cutErr, err); err != nil {
		d.stale = true
	}
	return drained, err
}

// cutFailed ends a failed server's connections in old workers, which run no checks of their own.
func (d *driver) cutFailed(b *balancer) error {
	if b.Spec.HealthCheck == nil || b.Parked != nil || len(d.oldWorkers.listings) == 0 {
		return nil
	}
	live, err := d.process.servers(b)
	if err != nil {
		return err
	}
	failed := sets.New[serverKey]()
	for _, l := range live {
		if l.down && l.checking && !l.disabled {
			failed.Insert(l.key)
		}
	}
	return d.oldWorkers.cut(failed)
}

func (d *driver) endDrains(b *balancer, drains []hostlb.Drain) (drained []hostlb.Server, err error) {
	if len(drains) == 0 {
		return nil, nil
	}
	keys := make([]serverKey, len(drains))
	for i := range drains {
		keys[i] = b.key(&drains[i].Server)
	}
	busy, err := d.busy(b, keys)
	if err != nil {
		return nil, err
	}
	overdue := sets.New[serverKey]()
	for i, drain := range drains {
		switch key := keys[i]; {
		case busy.Has(key) && drain.Overdue:
			// The drain ends at a later sweep, once the connections are seen to be gone.
			overdue.Insert(key)
			err = d.process.runtime.do("shutdown sessions server "+key.String(), noSuchServer...)
		case busy.Has(key):
		case drain.State != hostlb.Unlisted:
			drained = append(drained, drain.Server)
		default:
			if err = d.process.remove(key); err == nil {
				drained = append(drained, drain.Server)
			} else if errors.Is(err, errRefused) {
				err = nil
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return drained, d.oldWorkers.cut(overdue)
}

// remove deletes a server from the current worker, which refuses while any connection lingers.
func (p *process) remove(key serverKey) error {
	if err := p.runtime.do(fmt.Sprintf("set server %s state maint", key), noSuchServer...); err != nil {
		return err
	}
	return p.runtime.do("del server "+key.String(), append([]string{"Server deleted"}, noSuchServer...)...)
}
