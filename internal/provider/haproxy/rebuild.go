package haproxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// When the state is lost, HAProxy may still serve balancers that we know nothing of,
// and a reload would drop them. So a rebuild makes no reload until the server has
// sent or deleted each of them. Until then, backends follow through the runtime API.

// unknownBalancers has the ports of each such balancer, by escaped ID. A stored map is replaced, and never changed.
type unknownBalancers map[string][]string

var errNeedsReload = errors.New("its settings need a reload")

func (d *driver) currentUnknown() unknownBalancers {
	if unknown := d.unknown.Load(); unknown != nil {
		return *unknown
	}
	return nil
}

func (u unknownBalancers) has(id string) bool { return u[escapeName(id)] != nil }

// problem describes the rebuild for a binding's status, or returns "".
func (u unknownBalancers) problem() string {
	if len(u) == 0 {
		return ""
	}
	ports := slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(u))...)))
	return fmt.Sprintf("the state was lost, and HAProxy is not reloaded while it serves balancers that no binding has claimed, on ports %.100s; "+
		"create their bindings, or stop HAProxy to drop them", strings.Join(ports, ", "))
}

// rebuildError is the error of a change that has to wait for the rebuild.
func (d *driver) rebuildError() error {
	return cmp.Or[error](d.failure, &provider.RetryError{After: retryPeriod, Message: d.currentUnknown().problem()})
}

// findUnknown asks the worker, once, which balancers it serves, and ends the rebuild once a reload would drop nothing.
func (d *driver) findUnknown(ctx context.Context, hasWorker bool) error {
	if hasWorker && d.currentUnknown() == nil {
		sections, err := d.process.proxies()
		if err != nil {
			return err
		}
		unknown := unknownBalancers{}
		for section := range sections {
			if id, port, ok := strings.Cut(section, ":"); ok {
				unknown[id] = append(unknown[id], port)
			}
		}
		for id := range d.state.All() {
			delete(unknown, escapeName(id))
		}
		d.unknown.Store(&unknown)
		if len(unknown) > 0 {
			klog.FromContext(ctx).Info("HAProxy serves balancers that the state lacks; it is not reloaded until their bindings arrive", "portsByID", unknown)
		}
	}
	if !hasWorker && len(d.currentUnknown()) > 0 {
		d.unknown.Store(&unknownBalancers{})
	}
	d.rebuilding = len(d.currentUnknown()) > 0
	return nil
}

// syncWithoutReload is the repair during a rebuild. It parks the balancers that the worker cannot serve as it is.
func (d *driver) syncWithoutReload(ctx context.Context, some balancers) error {
	for id, b := range some {
		err := d.process.sync(b)
		if errors.Is(err, errRefused) {
			err = d.state.Park(ctx, id, errNeedsReload)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// applyDuringRebuild finishes a deletion, or a change to an unknown balancer, and reports whether it did.
func (d *driver) applyDuringRebuild(ctx context.Context, c *change) bool {
	unknown := d.currentUnknown()
	if !d.rebuilding || !c.Deletes() && !unknown.has(c.ID) {
		return false
	}
	if !c.Deletes() {
		if c.Request.PreserveBackends {
			c.Finish(&provider.RetryError{After: retryPeriod, Message: "the state was lost, so HAProxy keeps the backends that it has until a peer is Ready"})
			return true
		}
		if !d.state.Admit(c) {
			return true
		}
		d.state.Commit(c)
		if err := d.syncWithoutReload(ctx, balancers{c.ID: c.Next}); err != nil {
			d.stale, d.failure = true, err
		}
	}
	if unknown.has(c.ID) {
		rest := maps.Clone(unknown)
		delete(rest, escapeName(c.ID))
		d.unknown.Store(&rest)
		d.report()
		if len(rest) == 0 {
			d.stale, d.retryAt = true, time.Time{}
			d.supervise(ctx)
		}
	}
	switch {
	case !c.Deletes():
		c.Next = d.state.All()[c.ID]
		c.Finish(d.failure)
	case d.rebuilding || d.failure != nil:
		c.Finish(d.rebuildError())
	default:
		c.Finish(nil)
	}
	return true
}
