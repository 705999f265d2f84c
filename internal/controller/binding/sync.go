package binding

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	firstRetry = 500 * time.Millisecond
	lastRetry  = 300 * time.Second
	// nodesRetry is how often a binding looks whether the Nodes have been listed.
	nodesRetry = 100 * time.Millisecond
)

// work is a binding's progress with its provider.
type work struct {
	// generation is the one that the fields below are about.
	generation int64
	// refusal is why the spec is not accepted. If the provider gave it only once
	// it was called, offer paces the further calls.
	refusal *provider.RefusedError
	offer   backoff
	// failure is the last call's error, and retry paces the next call.
	failure error
	retry   backoff

	// held is nil until a call of this term has succeeded, and stale after one that may have half worked.
	held     *held
	stale    bool
	resyncAt time.Time
	adoption adoption
	// deleted means that the provider must not be called again.
	deleted bool
}

// backoff paces the attempts at one thing.
type backoff struct {
	failures int
	until    time.Time
}

func (b *backoff) fail(err error, now time.Time) {
	if retry, ok := errors.AsType[*provider.RetryError](err); ok && retry.After > 0 {
		b.until = now.Add(retry.After)
		return
	}
	// The jitter only shortens, so that lastRetry is a true bound.
	b.until = now.Add(wait.Jitter(min(firstRetry<<min(b.failures, 16), lastRetry)*4/5, 0.25))
	b.failures++
}

func (c *Controller) sync(ctx context.Context, l *lane, key cache.ObjectName) {
	c.mu.Lock()
	e := c.entries[key]
	if e == nil || e.lane != l {
		c.mu.Unlock()
		return
	}
	binding, urgent := e.binding, e.urgent
	e.urgent = false
	c.mu.Unlock()

	w := &e.work
	if w.generation != binding.Generation {
		// Deletion raises the generation too.
		w.generation, w.refusal, w.offer, w.failure, w.retry = binding.Generation, nil, backoff{}, nil, backoff{}
	}
	if urgent {
		w.offer.until, w.retry.until, w.resyncAt = time.Time{}, time.Time{}, time.Time{}
	}
	ctx = klog.NewContext(ctx, klog.LoggerWithValues(klog.FromContext(ctx), "binding", key))

	var wake []time.Time
	if deleting(binding) {
		c.remove(ctx, e, binding)
	} else {
		wake = append(wake, c.reconcile(ctx, e, binding), w.offer.until, w.resyncAt)
	}
	wake = append(wake, w.retry.until)
	// A time that has passed is one that a backoff, which is also among these, holds up.
	now := time.Now()
	if wake = slices.DeleteFunc(wake, func(t time.Time) bool { return t.IsZero() || t.Before(w.retry.until) }); len(wake) > 0 {
		l.queue.AddAfter(key, max(slices.MinFunc(wake, time.Time.Compare).Sub(now), time.Millisecond))
	}
}

// reconcile offers the binding's spec, and while that is refused keeps the
// backends of the applied one current. It returns when to look again, or zero.
func (c *Controller) reconcile(ctx context.Context, e *entry, binding *v1alpha1.LBBinding) time.Time {
	w := &e.work
	var result attempt
	if err := c.check(ctx, e.lane, binding); err != nil {
		w.refusal, w.offer = asRefusal(err), backoff{}
	} else if !time.Now().Before(w.offer.until) {
		result = c.apply(ctx, e, &binding.Spec)
		switch refusal, refused := errors.AsType[*provider.RefusedError](result.err); {
		case refused:
			w.refusal, w.failure, w.retry = refusal, nil, backoff{}
			w.offer.fail(refusal, time.Now())
		case !result.skipped:
			w.refusal, w.offer = nil, backoff{}
		}
	}
	if w.refusal != nil {
		result = attempt{}
		c.mu.Lock()
		applied := e.applied
		e.holds.settled = e.holds.settled || e.lane.provider == nil
		if applied == nil {
			e.holds.clear()
		}
		c.mu.Unlock()
		if applied != nil && e.lane.provider != nil {
			result = c.apply(ctx, e, applied)
		} else {
			w.resyncAt = time.Time{}
		}
	}
	if result.skipped {
		// Nothing is due before the reason for skipping is looked at again.
		for _, due := range []*time.Time{&w.resyncAt, &w.offer.until, &w.retry.until} {
			if due.Before(time.Now()) {
				*due = time.Time{}
			}
		}
	}
	if errors.Is(result.err, errDeposed) || ctx.Err() != nil {
		w.retry.until = time.Now().Add(firstRetry)
		return time.Time{}
	}
	if !result.skipped {
		w.settle(ctx, result.err)
	}
	if !result.skipped || w.refusal != nil {
		c.publish(e, binding)
	}
	return result.wake
}

func (w *work) settle(ctx context.Context, err error) {
	w.failure = err
	if err == nil {
		w.retry = backoff{}
		return
	}
	w.retry.fail(err, time.Now())
	if _, pending := errors.AsType[*provider.RetryError](err); !pending {
		klog.FromContext(ctx).Error(err, "The provider failed", "retryIn", time.Until(w.retry.until).Round(time.Millisecond))
	}
}

// check refuses what can be refused with no I/O.
func (c *Controller) check(ctx context.Context, l *lane, binding *v1alpha1.LBBinding) (err error) {
	if l.provider == nil {
		return c.unknownProvider(binding)
	}
	if binding.Spec.NodeSelector != nil && c.config.Host == nil {
		return provider.Unsupported("spec.nodeSelector: a standalone server has no Nodes; use spec.peerSelector")
	}
	if err := l.provider.Allow.Check(binding.Namespace, &binding.Spec); err != nil {
		return err
	}
	defer recoverInto(ctx, &err)
	return l.provider.Check(ctx, providerSpec(&binding.Spec))
}

func (c *Controller) unknownProvider(binding *v1alpha1.LBBinding) *provider.RefusedError {
	return &provider.RefusedError{
		Reason: v1alpha1.ReasonUnknownProvider,
		Message: "spec.provider: this server has no provider named " + binding.Spec.Provider +
			"; add it to --provider-config, or make the binding anew with one of: " + strings.Join(slices.Sorted(maps.Keys(c.lanes)), ", "),
	}
}

func asRefusal(err error) *provider.RefusedError {
	if refusal, ok := errors.AsType[*provider.RefusedError](err); ok {
		return refusal
	}
	return &provider.RefusedError{Reason: v1alpha1.ReasonProviderError, Message: err.Error()}
}
