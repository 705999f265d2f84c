package haproxy

import (
	"context"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Watch reports each balancer that is left out for want of its port, or taken back.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	var before balancers
	wait.UntilWithContext(ctx, func(context.Context) {
		now := p.engine.current()
		for id, b := range now {
			if wasParked := before[id] != nil && before[id].parked != nil; wasParked != (b.parked != nil) {
				changed(b.Ref)
			}
		}
		before = now
	}, inspectPeriod)
}
