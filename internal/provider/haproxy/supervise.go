package haproxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const (
	// inspectPeriod is how often HAProxy is asked what it runs.
	inspectPeriod = time.Second
	// retryPeriod is the pause after a failed repair.
	retryPeriod = time.Second
)

// supervise keeps HAProxy running with the current balancers.
func (d *driver) supervise(ctx context.Context) {
	if d.killed.Swap(false) {
		d.stale, d.retryAt = true, time.Time{}
	}
	if time.Now().Before(d.retryAt) {
		return
	}
	running, err := d.process.running()
	if err == nil && running && !d.stale && !d.drifted() {
		return
	}
	if err == nil {
		err = d.repair(ctx, running)
	}
	if err != nil {
		if ctx.Err() == nil && (d.failure == nil || d.failure.Error() != err.Error()) {
			klog.FromContext(ctx).Error(err, "Cannot bring HAProxy up to date; will keep trying", "directory", d.dir.root)
		}
		d.retryAt = time.Now().Add(retryPeriod)
	}
	d.stale, d.failure = err != nil, err
	d.report()
}

// report tells the engine whether repairs fail, and what a rebuild waits for.
func (d *driver) report() {
	d.state.Report(hostlb.Trouble{Failing: d.failure != nil, Message: d.currentUnknown().problem()})
}

// drifted reports whether the worker has gone or runs something else, or a parked balancer could listen now.
func (d *driver) drifted() bool {
	if time.Now().Before(d.inspectAt) {
		return false
	}
	d.inspectAt = time.Now().Add(inspectPeriod)
	for _, b := range d.state.All() {
		if b.Parked != nil && !d.rebuilding && b.CanListen(nil) == nil {
			return true
		}
	}
	// After someone else's reload, checks are on again for servers that drain.
	procs, err := d.process.processes()
	if err != nil || procs.worker != d.worker {
		return true
	}
	loaded, err := d.process.loaded()
	return err != nil || !d.rebuilding && loaded != fingerprint(d.state.All())
}

// repair starts, adopts or reloads HAProxy, whichever it takes.
func (d *driver) repair(ctx context.Context, running bool) error {
	var loaded string
	if running {
		procs, err := d.process.revive(ctx)
		if err == nil && procs.worker != 0 {
			loaded, err = d.process.loaded()
		}
		if err != nil {
			return fmt.Errorf("HAProxy is running but does not answer: %w", err)
		}
	}
	if d.rebuilding {
		if err := d.findUnknown(ctx, loaded != ""); err != nil {
			return err
		}
	}
	all := d.state.All()
	if d.rebuilding {
		d.worker = d.process.soleWorker()
		return d.syncWithoutReload(ctx, all)
	}
	defer d.saveAll(ctx)
	if err := d.park(ctx, loaded != ""); err != nil {
		return err
	}

	if loaded == fingerprint(all) {
		// If the runtime API refuses something, fall back to a reload.
		if err := d.settle(false); !errors.Is(err, errRefused) {
			return err
		}
	}
	if err := d.process.validate(ctx, all); err != nil {
		return err
	}
	if err := d.load(ctx, all); err != nil {
		return err
	}
	return d.settle(true)
}

// park leaves out each balancer that cannot listen, as when another program took its port while
// HAProxy was down, and takes back those that can. One such balancer would stop HAProxy from starting.
func (d *driver) park(ctx context.Context, hasWorker bool) (err error) {
	var serving map[string]bool
	if hasWorker {
		if serving, err = d.process.proxies(); err != nil {
			return err
		}
	}
	for id, b := range d.state.All() {
		open := slices.DeleteFunc(b.Sockets(), func(s hostlb.Socket) bool { return !serving[b.proxyName(s.Port())] })
		err = errors.Join(err, d.state.Park(ctx, id, b.CanListen(open)))
	}
	return err
}

// load has HAProxy run the given balancers, by a start or a reload.
func (d *driver) load(ctx context.Context, all balancers) error {
	running, err := d.process.running()
	if err != nil {
		return err
	}
	err = d.withVerdicts(ctx, all, running, func() error {
		// The caller's save then writes the true limits, for a start or reload by someone else.
		if err := d.dir.writeConfig(configFile, all.withLowestLimits()); err != nil {
			return err
		}
		if running {
			klog.FromContext(ctx).V(2).Info("Reloading HAProxy", "balancers", len(all))
			return d.process.reload(ctx)
		}
		klog.FromContext(ctx).Info("Starting HAProxy", "directory", d.dir.root, "balancers", len(all))
		return d.process.start(ctx)
	})
	if err != nil {
		return err
	}
	loaded, err := d.process.loaded()
	if err == nil && loaded != fingerprint(all) {
		err = errors.New("HAProxy runs another configuration than the one just written")
	}
	return err
}

// settle follows a load or an adoption. It sets through the runtime API what the
// configuration file cannot, and ends the connections of deleted balancers in old workers.
func (d *driver) settle(loaded bool) error {
	// Record the worker first, so that a worker that takes over during the commands below counts as drift.
	d.worker = d.process.soleWorker()
	all := d.state.All()
	// A file that was just loaded has set everything but the checks of draining servers, which readVerdicts sees to.
	if !loaded {
		for _, b := range all {
			if err := d.process.sync(b); err != nil {
				return err
			}
		}
	}
	if err := d.readVerdicts(); err != nil {
		return err
	}
	for _, b := range all {
		if err := d.followLimit(b); err != nil {
			return err
		}
	}
	return d.oldWorkers.tidy(all)
}
