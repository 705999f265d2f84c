package binding

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// reportOrphans tells of balancers that have no binding. It never deletes them:
// storage that was lost looks just the same.
func (c *Controller) reportOrphans(ctx context.Context, l *lane, lister provider.Lister) {
	logger := klog.FromContext(ctx).WithValues("provider", l.name)
	reported := sets.New[provider.Ref]()
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		orphans, err := c.findOrphans(ctx, l, lister)
		if err != nil {
			logger.V(1).Info("Cannot list the provider's balancers", "err", err)
			return
		}
		for ref := range orphans.Difference(reported) {
			logger.Info("A balancer has no binding; to remove it, create a binding of its name and delete that",
				"binding", cache.NewObjectName(ref.Namespace, ref.Name), "id", ref.ID)
		}
		reported = orphans
		c.config.Metrics.orphans.WithLabelValues(l.name).Set(float64(len(orphans)))
	}, c.config.ResyncPeriod, 0.1, true)
}

func (c *Controller) findOrphans(ctx context.Context, l *lane, lister provider.Lister) (sets.Set[provider.Ref], error) {
	// Those that were bound when the list began may be in it, and deleted since.
	owners := c.lanesByBalancerID()
	listed, err := invoke(ctx, l, call{verb: "list"}, func(ctx context.Context) (map[string][]provider.Ref, error) {
		if shared, ok := lister.(providerconfig.PlaceLister); ok {
			return shared.ListByPlace(ctx)
		}
		refs, err := lister.List(ctx)
		return map[string][]provider.Ref{ownPlace: refs}, err
	})
	if err != nil {
		return nil, err
	}
	maps.Copy(owners, c.lanesByBalancerID())

	orphans := sets.New[provider.Ref]()
	for place, refs := range listed {
		// A binding that has moved to another provider leaves an orphan, unless that one uses this place too.
		usesPlace := map[*lane]bool{l: true, nil: false}
		for _, ref := range refs {
			owner := owners[ref.ID]
			if _, known := usesPlace[owner]; !known {
				usesPlace[owner] = owner.mayUse(ctx, place)
			}
			if !usesPlace[owner] {
				orphans.Insert(ref)
			}
		}
	}
	return orphans, nil
}

// ownPlace is the place of a provider that is no PlaceLister, and so shares it with no other.
const ownPlace = ""

// mayUse tells whether the lane's provider keeps balancers in another provider's
// place. In doubt it says yes, so that nobody is told to remove a balancer in use.
func (l *lane) mayUse(ctx context.Context, place string) bool {
	if l.provider == nil || place == ownPlace {
		return false
	}
	shared, ok := l.provider.Provider.(providerconfig.PlaceLister)
	if !ok {
		return false
	}
	places, err := invoke(ctx, l, call{verb: "list"}, shared.Places)
	return err != nil || slices.Contains(places, place)
}

// lanesByBalancerID returns the lane of each balancer that has a binding.
func (c *Controller) lanesByBalancerID() map[string]*lane {
	c.mu.Lock()
	defer c.mu.Unlock()
	lanes := make(map[string]*lane, len(c.entries))
	for _, e := range c.entries {
		lanes[e.ref.ID] = e.lane
	}
	return lanes
}
