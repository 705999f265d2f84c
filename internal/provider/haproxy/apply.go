package haproxy

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// change is a call of Ensure or Delete.
type change = hostlb.Change[*balancer]

// Apply carries out the changes that the runtime API can make, and queues the rest for a reload.
func (d *driver) Apply(ctx context.Context, batch []*change) {
	if d.stale {
		d.supervise(ctx)
	}
	batch = slices.DeleteFunc(batch, func(c *change) bool { return d.applyDuringRebuild(ctx, c) })
	changed := balancers{}
	// applied is false for a change that did not reach HAProxy. It then succeeds only if the repair below does.
	applied := map[*change]bool{}
	for _, c := range batch {
		d.waiting.drop(c.ID)
		if !d.state.Prepare(c) {
			continue
		}
		old := d.state.All()[c.ID]
		if old == nil || c.Deletes() || c.Next.static != old.static {
			d.waiting.add(c, time.Now())
			d.state.WakeAt(d.waiting.deadline())
			continue
		}
		c.Next.Parked = old.Parked
		// Traffic first, then the disk. A crash in between undoes only a change that was never acknowledged.
		// After one timeout, skip the commands for the other changes, or each would wait for a silent HAProxy too.
		if !errors.Is(d.failure, os.ErrDeadlineExceeded) {
			d.sync(old, c)
		}
		d.state.Commit(c)
		changed[c.ID], applied[c] = c.Next, d.failure == nil
	}
	if len(changed) == 0 {
		return
	}
	d.save(ctx, changed)
	if errors.Is(d.failure, errRefused) {
		d.supervise(ctx)
	}
	for c, ok := range applied {
		switch parked := d.state.All()[c.ID].Parked; {
		case !ok && d.failure != nil:
			c.Finish(d.failure)
		case parked != nil && !d.rebuilding:
			// Success would leave the binding Ready. It is not wrapped as a refusal, because the change is kept.
			c.Finish(errors.New("cannot listen: " + parked.Error()))
		default:
			c.Finish(nil)
		}
	}
}

// sync makes a change through the runtime API. It keeps an earlier failure, which usually says more, unless this one is a timeout.
func (d *driver) sync(old *balancer, c *change) {
	var withdrawals []step
	if !d.stale && old.Parked == nil {
		withdrawals = withdrawalSteps(old, c.Next)
	}
	err := d.process.runtime.run(withdrawals)
	// With no health check or limit, a withdrawal is only weights. To list every server costs far more, so drift is left for later.
	if err == nil && len(withdrawals) > 0 && c.Next.Spec.HealthCheck == nil && c.Next.connectionLimit() == 0 && !c.Request.Resync {
		// A worker that dies in a command is as silent as one that carries it out, so this also shows that it is there.
		if err = d.process.reopenFrontends(c.Next); err == nil {
			return
		}
	}
	// The comparison with HAProxy's servers makes up for any other failure.
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		err = d.process.sync(c.Next)
	}
	if err == nil && c.Request.Resync {
		// This reads a long line for each server, which is why only a resync does it for every balancer.
		err = cmp.Or(d.process.liftLimits(c.Next), d.applyLimit(c.Next))
	} else if err == nil {
		err = d.followLimit(c.Next)
	}
	if err != nil && (d.failure == nil || errors.Is(err, os.ErrDeadlineExceeded)) {
		d.stale, d.failure = true, err
	}
}

// applyWithReload carries out a batch with one reload, leaving out each change that would make it fail.
func (d *driver) applyWithReload(ctx context.Context, batch []*change) {
	d.supervise(ctx)
	if d.rebuilding {
		for _, c := range batch {
			c.Finish(d.rebuildError())
		}
		return
	}
	batch = d.admit(batch)
	if len(batch) == 0 {
		return
	}
	err := d.validate(ctx, batch)
	if errors.Is(err, errRejected) {
		batch, err = d.dropRejected(ctx, batch), nil
	}
	if err == nil && len(batch) > 0 {
		if err = d.load(ctx, withChanges(maps.Clone(d.state.All()), batch)); err == nil {
			for _, c := range batch {
				d.state.Commit(c)
			}
			d.saveAll(ctx)
			err = d.settle(true)
		}
	}
	if err != nil {
		d.stale = true
	}
	for _, c := range batch {
		c.Finish(err)
	}
}

// admit refuses the changes whose sockets are taken, and returns the others. HAProxy's own
// check tries no socket, and a reload that cannot bind one pauses all listeners for two seconds.
func (d *driver) admit(batch []*change) (admitted []*change) {
	for _, c := range batch {
		// This prepares the change again, since drains may have ended while it waited.
		if !d.state.Admit(c, admitted...) {
			continue
		}
		if !c.Deletes() {
			if err := c.Next.CanListen(d.state.OpenSockets(c.ID)); err != nil {
				c.Finish(err)
				continue
			}
		}
		admitted = append(admitted, c)
	}
	return admitted
}

// withChanges applies a batch to a map of balancers, and returns the map.
func withChanges(all balancers, batch []*change) balancers {
	for _, c := range batch {
		if all[c.ID] = c.Next; c.Deletes() {
			delete(all, c.ID)
		}
	}
	return all
}

// validate has HAProxy check the balancers of a batch. They share nothing with the
// others, so the cost is that of the batch however many balancers there are.
func (d *driver) validate(ctx context.Context, batch []*change) error {
	if changed := withChanges(balancers{}, batch); len(changed) > 0 {
		return d.process.validate(ctx, changed)
	}
	return nil
}

// dropRejected finishes the changes that HAProxy rejects, found by bisection, and returns the others.
func (d *driver) dropRejected(ctx context.Context, batch []*change) []*change {
	err := d.validate(ctx, batch)
	if err == nil {
		return batch
	}
	if half := len(batch) / 2; half > 0 {
		return slices.Concat(d.dropRejected(ctx, batch[:half]), d.dropRejected(ctx, batch[half:]))
	}
	if errors.Is(err, errRejected) {
		err = provider.Unsupported("%v", err)
	}
	// Validation has overwritten the files with the balancer's source ranges, and the repair restores them.
	d.stale = true
	batch[0].Finish(err)
	return nil
}
