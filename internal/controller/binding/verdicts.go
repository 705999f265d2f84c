package binding

import (
	"context"
	"errors"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// minAskRetryDelay and maxAskRetryDelay bound the backoff after a provider has failed to report.
	minAskRetryDelay, maxAskRetryDelay = 50 * time.Millisecond, 10 * time.Second
	// askDelay gathers the verdicts that change together into one call to the provider.
	askDelay = 10 * time.Millisecond
)

// needsVerdicts tells whether the status for an outcome depends on the provider's reports. It needs Controller.mu.
func (e *entry) needsVerdicts(o *outcome) bool {
	switch {
	case o == nil || o.deleting || !e.queue.caller.ReportsBackends():
		return false
	case o.applied == nil:
		return e.appliedSpec != nil && new(convert.Spec(e.appliedSpec)).EffectiveHealthCheck() != nil
	}
	return o.applied.Spec.EffectiveHealthCheck() != nil && !o.applied.Adopted
}

// verdictChanged is called by a provider.BackendReporter.
func (c *Controller) verdictChanged(q *providerQueue, ref provider.Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entryOf(q, ref); e != nil && e.needsVerdicts(e.latest) {
		q.verdicts.AddAfter(e.key, askDelay)
	}
}

// syncVerdicts asks the provider for a balancer's verdicts, and shows them with the binding's latest
// outcome. Package verdict decides. It has workers of its own, so no call of Ensure delays it.
func (c *Controller) syncVerdicts(ctx context.Context, q *providerQueue, key cache.ObjectName) error {
	c.mu.Lock()
	e := c.entries[key]
	if e == nil || e.queue != q || e.latest == nil {
		c.mu.Unlock()
		return nil
	}
	binding, o, needed := e.binding, e.latest, e.needsVerdicts(e.latest)
	c.mu.Unlock()
	if !needed {
		e.verdicts = verdict.Tracker{}
		return nil
	}
	report := verdict.Report{Applied: o.applied}
	if report.Applied == nil {
		report.Applied = c.inheritedPlan(e)
	}
	if report.Applied == nil || report.Applied.Spec.EffectiveHealthCheck() == nil {
		return nil
	}
	if report.Hosts, report.Err = q.caller.ReportBackends(ctx, e.ref); ctx.Err() != nil || errors.Is(report.Err, providerconfig.ErrNotLeader) {
		return providerconfig.ErrNotLeader
	}
	c.mu.Lock()
	report.Sent = e.sent
	gone := e.binding == nil || deleting(e.binding)
	c.mu.Unlock()
	if gone {
		return nil
	}

	result := e.verdicts.Judge(report, time.Now())
	c.recordEvents(ctx, binding, verdictEvents(result.Changes)...)
	if !result.Hold {
		c.showVerdicts(e, o, result)
	}
	if report.Err == nil || errors.Is(report.Err, errors.ErrUnsupported) {
		if !result.AskAgain.IsZero() {
			q.verdicts.AddAfter(key, time.Until(result.AskAgain))
		}
		return nil
	}
	klog.FromContext(ctx).V(1).Info("The provider did not report on the backends", "binding", key, "err", report.Err)
	if result.Hold {
		// The queue's backoff could outlast the hold.
		q.verdicts.AddAfter(key, min(time.Until(result.AskAgain), 5*minAskRetryDelay))
	}
	return report.Err
}

// showVerdicts shows an outcome together with the verdicts that were reported for its plan.
func (c *Controller) showVerdicts(e *entry, o *outcome, result verdict.Result) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.latest.applied == o.applied {
		o = e.latest
	}
	// A newer outcome that needed no report may have been shown meanwhile.
	if e.binding != nil && (e.outcome == nil || e.outcome.serial <= o.serial) {
		c.show(e, o.with(result.Summary, result.Silence))
	}
}

// inheritedPlan stands in for the plan that the last leader applied, while this one cannot apply
// any. It has today's members under the applied spec. It is nil if those are not known.
func (c *Controller) inheritedPlan(e *entry) *plan.Applied {
	awaitingNodes := c.config.HostCluster != nil && !c.nodesSynced()
	c.mu.Lock()
	spec, binding := e.appliedSpec, e.binding
	if binding == nil || spec == nil || spec.NodeSelector != nil && awaitingNodes {
		c.mu.Unlock()
		return nil
	}
	p := c.chooseBackends(e, e.appliedGroup, spec, time.Now())
	c.mu.Unlock()
	return &plan.Applied{
		Plan: p.For(spec, e.queue.caller.Provider.TargetsInstances), Status: provider.Status{Skipped: binding.Status.Skipped},
		Adopted: !degradedSince(binding, v1alpha1.ReasonAdopted).IsZero(),
	}
}
