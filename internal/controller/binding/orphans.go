package binding

import (
	"context"
	"maps"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// reportOrphans logs and counts a provider's balancers that have no binding. It never
// deletes them, because after a loss of storage every balancer looks like an orphan.
func (c *Controller) reportOrphans(ctx context.Context, q *providerQueue) {
	logger := klog.FromContext(ctx).WithValues("provider", q.caller.Name)
	defer c.config.Metrics.orphans.Delete(map[string]string{"provider": q.caller.Name})
	reported := sets.New[provider.Ref]()
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		// Note the owners both before and after listing, since bindings come and go while the provider lists.
		owners := c.balancerOwners()
		listed, err := q.caller.List(ctx)
		if err != nil {
			logger.V(1).Info("Cannot list the provider's balancers", "err", err)
			return
		}
		maps.Copy(owners, c.balancerOwners())
		orphans := sets.New[provider.Ref]()
		for at, refs := range strayBalancers(q.caller.Name, listed, owners) {
			// A binding that has moved to another provider leaves an orphan, unless that one uses this place too.
			if !c.queueOf(at.owner).caller.MayUse(ctx, at.place) {
				orphans.Insert(refs...)
			}
		}
		for ref := range orphans.Difference(reported) {
			logger.Info("A balancer has no binding; to remove it, create a binding of its name and delete that",
				"binding", klog.KRef(ref.Namespace, ref.Name), "id", ref.ID)
		}
		reported = orphans
		c.config.Metrics.orphans.WithLabelValues(q.caller.Name).Set(float64(len(orphans)))
	}, c.config.ResyncPeriod, 0.1, true)
}

// stray is where a balancer was listed, and the provider that its binding names. owner is
// the constant unconfigured (empty) if it has no binding, or if that names an unknown provider.
type stray struct{ place, owner string }

// strayBalancers groups the balancers that a provider listed, and that no binding of that provider owns.
// It leaves out those of a host's --bootstrap file, which owns them until they are adopted.
func strayBalancers(name string, listed map[string][]provider.Ref, owners map[string]string) map[stray][]provider.Ref {
	strays := map[stray][]provider.Ref{}
	for place, refs := range listed {
		for _, ref := range refs {
			if at := (stray{place, owners[ref.ID]}); at.owner != name && !protocol.IsBootstrapID(ref.ID) {
				strays[at] = append(strays[at], ref)
			}
		}
	}
	return strays
}

// balancerOwners returns the provider of each binding, by the ID of its balancer.
func (c *Controller) balancerOwners() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	owners := make(map[string]string, len(c.entries))
	for _, e := range c.entries {
		owners[e.ref.ID] = e.queue.caller.Name
	}
	return owners
}
