package binding

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// namespaceTimeout bounds how long a host cluster that is down delays a Retain binding.
	namespaceTimeout = time.Second
	// slowCall is how long a call runs before status says so. A quick deletion then needs no write.
	slowCall = time.Second
)

// sync is the executor: it runs step, does what that decides, and repeats until step asks
// for no further call. It returns when to sync again, or zero.
func (c *Controller) sync(ctx context.Context, e *entry, restore bool) time.Time {
	c.mu.Lock()
	in := &input{binding: e.binding, resync: e.resync, recheck: e.recheck, restore: restore}
	e.resync, e.recheck, e.state.env = false, false, e.queue.env
	c.mu.Unlock()
	if e.state.env.needsLabels() {
		in.namespaceLabels = c.namespaceLabels(e.key.Namespace)
	}
	ctx = klog.NewContext(ctx, klog.LoggerWithValues(klog.FromContext(ctx), "binding", e.key))

	for in.binding != nil && ctx.Err() == nil {
		in.now, in.jitter = time.Now(), c.jitter()
		next, d := step(e.state, in)
		if next.applied != e.state.applied || d.cannotApply || d.noBalancer {
			c.record(e, &next, d)
		}
		e.state = next
		if in.last = d.call; d.call.Verb != "" {
			c.executeAndAnnounce(ctx, e, in, d.outcome)
			continue
		}
		if d.outcome != nil {
			c.publish(ctx, e, d.outcome)
			if in.err != nil && d.outcome.fault() != nil {
				// An event has logged each new error.
				klog.FromContext(ctx).V(1).Info("The provider failed", "err", in.err, "retryIn", d.wake.Sub(in.now).Round(time.Millisecond))
			}
		}
		return d.wake
	}
	return time.Time{}
}

// executeAndAnnounce makes the call in.last. If that is slow, it meanwhile publishes ifSlow, unless that is nil.
func (c *Controller) executeAndAnnounce(ctx context.Context, e *entry, in *input, ifSlow *outcome) {
	if ifSlow == nil {
		in.err = c.execute(ctx, e, in)
		return
	}
	result := make(chan error, 1)
	go func() { result <- c.execute(ctx, e, in) }()
	select {
	case in.err = <-result:
	case <-time.After(slowCall):
		c.publish(ctx, e, ifSlow)
		in.err = <-result
	}
}

// execute makes the call in.last, and stores in the input what it yields besides an error.
func (c *Controller) execute(ctx context.Context, e *entry, in *input) (err error) {
	switch in.last.Verb {
	case allocate:
		in.floating, err = c.allocate(ctx, e, in.last.Source)
	case confirmAddresses:
		return c.confirmAddresses(e)
	case makePlan, updateHistory:
		if in.plan, in.planAt = c.planBackends(e, in); in.plan != nil {
			// This needs no lock, and takes long for a large group.
			in.plan = in.plan.For(in.last.Source, e.queue.caller.Provider.TargetsInstances)
			in.plan.Spec = withFloating(in.plan.Spec, in.last.Spec.Floating)
		}
	case recordOwnership, removeFinalizer:
		return c.updateBinding(ctx, e, in.last.Verb)
	case checkNamespace:
		ctx, cancel := context.WithTimeout(ctx, namespaceTimeout)
		defer cancel()
		if c.config.HostCluster.Terminating(ctx, e.key.Namespace) {
			return errTerminating
		}
	default:
		in.status, err = e.queue.caller.Do(ctx, in.last)
		if in.last.Verb == providerconfig.Ensure && err == nil && !e.plannedChange.IsZero() {
			c.config.Metrics.propagation.WithLabelValues(e.queue.caller.Name).Observe(time.Since(e.plannedChange).Seconds())
		}
	}
	return err
}

// planBackends carries out makePlan and updateHistory. If it cannot plan yet, it returns when to try again.
func (c *Controller) planBackends(e *entry, in *input) (_ *plan.Plan, retryAt time.Time) {
	awaitingNodes := c.config.HostCluster != nil && !c.nodesSynced()
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.binding == nil || e.binding.Generation != in.binding.Generation {
		return nil, in.now.Add(catchUpRetry)
	}
	if e.appliedGroup != nil {
		if until := e.appliedGroup.Burst.WaitUntil(e.changedAt); in.now.Before(until) {
			return nil, until
		}
	}
	spec, g := in.last.Source, e.group
	if in.last.AllowedBefore {
		g = e.appliedGroup
	}
	if awaitingNodes && (spec.NodeSelector != nil ||
		e.queue.caller.Provider.TargetsInstances && slices.ContainsFunc(c.catalog.Snapshot(g).Members, (*membership.Member).NeedsNode)) {
		e.tracker.CannotApply()
		return nil, in.now.Add(catchUpRetry)
	}
	p := c.chooseBackends(e, g, spec, in.now)
	if g == e.appliedGroup {
		*e.history = p.History
	}
	if in.last.Verb == updateHistory {
		return nil, time.Time{}
	}
	e.plannedChange, e.changedAt = cmp.Or(e.plannedChange, e.changedAt), time.Time{}
	e.sent = p.Backends
	e.tracker.Sending(p.Backends)
	return &p, time.Time{}
}

// record shares with the other workers what a step has found: a newly applied plan, or that drains need not wait.
func (c *Controller) record(e *entry, next *state, d decision) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.noBalancer {
		e.tracker.NoBalancer()
	} else if d.cannotApply {
		e.tracker.CannotApply()
	}
	was, applied := e.state.applied, next.applied
	if applied == was || e.binding == nil {
		return
	}
	*e.history, e.plannedChange = applied.History, time.Time{}
	if applied.Source != e.state.appliedSpec {
		e.appliedSpec, e.appliedGroup = applied.Source, c.switchGroup(e, e.appliedGroup, applied.Source)
	}
	if was != nil && (applied.Source != was.Source || !slices.Equal(applied.Spec.Floating, was.Spec.Floating)) && !reflect.DeepEqual(was.Spec, applied.Spec) {
		c.retryConflicts()
	}
	if !next.usingApplied && !slices.Equal(applied.Spec.Floating, e.queue.claims[e.owner()].Has) {
		// The balancer has left the addresses of its earlier spec.
		c.setClaim(e, applied.Spec.Floating)
	}
	for _, peer := range e.tracker.Applied(applied, time.Now()) {
		if name := cache.NewObjectName(e.key.Namespace, peer); c.draining[name] != nil {
			c.drains.Add(name)
		}
	}
}

// updateBinding carries out recordOwnership or removeFinalizer, on the latest version of the binding.
func (c *Controller) updateBinding(ctx context.Context, e *entry, verb providerconfig.Verb) error {
	c.mu.Lock()
	binding := e.binding.DeepCopy()
	c.mu.Unlock()
	switch client := c.config.Client.PeeringV1alpha1().LBBindings(e.key.Namespace); {
	case binding == nil:
		return apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), e.key.Name)
	case verb == removeFinalizer:
		binding.Finalizers = slices.DeleteFunc(binding.Finalizers, func(name string) bool { return name == v1alpha1.FinalizerLoadBalancer })
		return write(ctx, c, "Cannot remove the finalizer", client.Update, binding)
	case !ensureAttempted(binding):
		binding.Status.Backends = &v1alpha1.BackendCounts{}
		return write(ctx, c, "Cannot write status, which must come before the balancer is created", client.UpdateStatus, binding)
	}
	return nil
}

// write updates an object. It logs a failure with the message, unless the cache was behind or the term is over.
func write[T metav1.Object](ctx context.Context, c *Controller, message string, update func(context.Context, T, metav1.UpdateOptions) (T, error), object T) error {
	_, err := writeAndGet(ctx, c, message, update, object)
	return err
}

func writeAndGet[T metav1.Object](ctx context.Context, c *Controller, message string, update func(context.Context, T, metav1.UpdateOptions) (T, error), object T) (T, error) {
	writeCtx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	written, err := update(writeCtx, object, metav1.UpdateOptions{})
	if err != nil && !isStaleWrite(err) && ctx.Err() == nil && c.config.Leading() {
		klog.FromContext(ctx).Error(err, message, "object", klog.KObj(object))
	}
	return written, err
}
