package binding

import (
	"context"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// countsDelay gathers a burst of membership changes into one write for each
	// binding, and keeps those writes from competing with the calls to providers.
	countsDelay = 500 * time.Millisecond
	// verdictsDelay takes its place for a binding with verdicts, which must show within a second of the check.
	verdictsDelay = 50 * time.Millisecond
)

// publish takes the outcome of a sync. If that has a new plan with a health check, it goes into
// status only once the provider has been asked for verdicts: a new backend must not count as ready before.
func (c *Controller) publish(ctx context.Context, e *entry, o *outcome) {
	c.mu.Lock()
	binding, before := e.binding, e.latest
	if binding == nil {
		c.mu.Unlock()
		return
	}
	if e.latest = o; before != nil {
		o.serial = before.serial + 1
	}
	if o.refusal != nil && o.refusal.Reason == v1alpha1.ReasonConflict {
		c.conflicted.Insert(e)
	} else {
		c.conflicted.Delete(e)
	}
	switch {
	case e.outcome != nil && (e.outcome.applied == o.applied || o.deleting):
		c.show(e, o.with(e.outcome.verdicts, e.outcome.silence))
	case o.applied == nil || !e.needsVerdicts(o):
		c.show(e, o)
	}
	if e.needsVerdicts(o) || e.needsVerdicts(before) {
		e.queue.verdicts.Add(e.key)
	}
	c.mu.Unlock()
	c.recordEvents(ctx, binding, faultEvents(before, o, &binding.Status)...)
}

// show hands an outcome to the workers that write status. It needs Controller.mu.
func (c *Controller) show(e *entry, o *outcome) {
	if reach := e.reachOf(o); reach != o.reach {
		o = new(*o)
		o.reach = reach
	}
	was := e.outcome
	e.outcome = o
	c.config.Metrics.moveBinding(was, o)
	switch {
	case !onlyCountsDiffer(was, o):
		c.reports.Add(e.key)
	case was.verdicts != nil || o.verdicts != nil:
		c.reports.AddAfter(e.key, verdictsDelay)
	case !e.reportDelayed:
		e.reportDelayed = true
		c.reports.AddAfter(e.key, countsDelay)
	}
}

func onlyCountsDiffer(a, b *outcome) bool {
	healthy := func(o *outcome) bool { return o != nil && o.applied != nil && o.refusal == nil && o.failure == nil }
	return healthy(a) && healthy(b) && a.generation == b.generation && a.reach == b.reach && a.applied.Kept == b.applied.Kept && a.applied.Adopted == b.applied.Adopted &&
		a.applied.AnyReady() == b.applied.AnyReady() && reflect.DeepEqual(&a.applied.Status, &b.applied.Status)
}

// report writes a binding's status if it has changed.
func (c *Controller) report(ctx context.Context, key cache.ObjectName) error {
	var binding *v1alpha1.LBBinding
	var o *outcome
	var addresses []string
	c.mu.Lock()
	e := c.entries[key]
	if e != nil {
		binding, o, addresses, e.reportDelayed = e.binding, e.outcome, e.addresses(), false
	}
	c.mu.Unlock()
	if o == nil {
		return nil
	}
	updated := *binding
	updated.Status = o.status(&binding.Status, metav1.Now())
	updated.Status.Addresses = addresses
	if o.awaitsHolder(&binding.Status, &updated.Status) {
		return nil
	}
	c.mu.Lock()
	// Under the lock, so that the series of a binding that has just gone do not come back.
	if e.binding != nil {
		c.config.Metrics.setBackends(key, updated.Status.Backends)
	}
	c.mu.Unlock()
	if equality.Semantic.DeepEqual(&updated.Status, &binding.Status) {
		return nil
	}
	err := write(ctx, c, "Cannot write status", c.config.Client.PeeringV1alpha1().LBBindings(key.Namespace).UpdateStatus, &updated)
	if err == nil {
		c.recordEvents(ctx, binding, statusEvents(o, &binding.Status, &updated.Status)...)
	}
	return err
}
