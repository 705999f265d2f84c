package binding

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// reportOrphans tells of balancers that have no binding. It never deletes them:
// storage that was lost looks just the same.
func (c *Controller) reportOrphans(ctx context.Context, l *lane, lister provider.Lister) {
	logger := klog.FromContext(ctx).WithValues("provider", l.name)
	reported := sets.New[provider.Ref]()
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		// Those that were bound when the list began may be in it, and deleted since.
		bound := c.boundIn(l)
		refs, err := invoke(ctx, l, call{verb: "list"}, lister.List)
		if err != nil {
			logger.V(1).Info("Cannot list the provider's balancers", "err", err)
			return
		}
		bound = bound.Union(c.boundIn(l))
		orphans := sets.New[provider.Ref]()
		for _, ref := range refs {
			if bound.Has(ref.ID) {
				continue
			}
			if orphans.Insert(ref); !reported.Has(ref) {
				logger.Info("A balancer has no binding; to remove it, create a binding of its name and delete that",
					"binding", cache.NewObjectName(ref.Namespace, ref.Name), "id", ref.ID)
			}
		}
		reported = orphans
		c.config.Metrics.orphans.WithLabelValues(l.name).Set(float64(len(orphans)))
	}, c.config.ResyncPeriod, 0.1, true)
}

func (c *Controller) boundIn(l *lane) sets.Set[string] {
	c.mu.Lock()
	defer c.mu.Unlock()
	ids := sets.New[string]()
	for _, e := range c.entries {
		if e.lane == l {
			ids.Insert(e.ref.ID)
		}
	}
	return ids
}
