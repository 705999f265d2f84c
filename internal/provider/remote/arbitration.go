package remote

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// arbitrate sends a new spec to one host, the arbiter, before the others, and returns the
// arbiter's refusal if there is one. If all hosts got the spec at once, two bindings that want
// the same port could each win it on a different host. A floating address would then reach one
// or the other, depending on which host has it.
//
// The arbiter is the host that has been reachable for longest. A host that has just
// reconnected may not yet have the balancer that already uses the port.
func (p *Provider) arbitrate(ctx context.Context, hosts []*balancerHost, request provider.Request) error {
	specChanged := request.Previous != nil
	if len(hosts) == 1 || !specChanged && slices.ContainsFunc(hosts, func(h *balancerHost) bool { return h.hasReported(request.ID) }) {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	lookups := lookUp(ctx, hosts, request.Balancer)
	_, _ = gather(ctx, lookups)
	var arbiter *balancerHost
	for _, lookup := range lookups {
		switch {
		case !lookup.finished() || lookup.err != nil:
		case lookup.value != nil && !specChanged:
			// A host already has this balancer, so an earlier leader has arbitrated it.
			return nil
		case arbiter == nil || lookup.host.reconnectedAt().Before(arbiter.reconnectedAt()):
			arbiter = lookup.host
		}
	}
	if arbiter == nil {
		return ctx.Err()
	}

	message := protocol.Ensure{Stamp: p.stamp(ctx), Request: request}
	offer := arbiter.submit(request.Ref, &change{send: func(ctx context.Context) (provider.Status, error) {
		return p.ensureOn(ctx, arbiter, message)
	}})
	_, failed := gather(ctx, []*pendingReply[provider.Status]{offer})
	if refused, ok := errors.AsType[*provider.RefusedError](failed.combined()); ok {
		return refused
	}
	// Only a refusal stops the spec. After any other failure it still goes to all hosts.
	return ctx.Err()
}

func (h *balancerHost) hasReported(id string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.queues[id] != nil && h.queues[id].reported != nil
}

func (h *balancerHost) reconnectedAt() time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.reconnected
}
