package haproxy

import (
	"context"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Watch reports each balancer that is left out for want of its port, or taken back,
// and all of them when HAProxy starts or ceases to be beyond repair.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	var before balancers
	var wasFailing bool
	wait.UntilWithContext(ctx, func(context.Context) {
		now, failing := p.engine.current(), p.engine.failing.Load()
		for id, b := range now {
			if wasParked := before[id] != nil && before[id].parked != nil; wasParked != (b.parked != nil) || failing != wasFailing {
				changed(b.Ref)
			}
		}
		before, wasFailing = now, failing
	}, inspectPeriod)
}
