package remote

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// arbitrate offers a new spec to one host before the others, and returns its refusal
// if it gives one. Were all asked at once, two bindings that want one port could each
// win it on a different host, and a floating address would lead now to one and now to
// the other. The arbiter is the host longest in contact, since one that has just
// returned may not have the port's incumbent yet.
func (p *Provider) arbitrate(ctx context.Context, request provider.Request) error {
	changed := request.Previous != nil
	if len(p.hosts) == 1 || !changed && slices.ContainsFunc(p.hosts, func(h *host) bool { return h.hasReported(request.ID) }) {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	lookups := p.lookUp(ctx, request.Balancer)
	_, _ = gather(ctx, lookups)
	var arbiter *host
	for _, lookup := range lookups {
		switch {
		case !lookup.finished() || lookup.err != nil:
		case lookup.value != nil && !changed:
			// It was settled under an earlier leader.
			return nil
		case arbiter == nil || lookup.host.returnedAt().Before(arbiter.returnedAt()):
			arbiter = lookup.host
		}
	}
	if arbiter == nil {
		return ctx.Err()
	}

	message := protocol.Ensure{Stamp: p.stamp(ctx), Request: request}
	offer := arbiter.submit(request.Ref, &change{send: func(ctx context.Context) (provider.Status, error) {
		return postForStatus(ctx, arbiter.client, protocol.PathEnsure, message)
	}})
	_, failed := gather(ctx, []*pending[provider.Status]{offer})
	if refused, ok := errors.AsType[*provider.RefusedError](failed.verdict()); ok {
		return refused
	}
	// A host that is merely broken has no veto.
	return ctx.Err()
}

func (h *host) hasReported(id string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.lanes[id] != nil && h.lanes[id].reported != nil
}

func (h *host) returnedAt() time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.returned
}
