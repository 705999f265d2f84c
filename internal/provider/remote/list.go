package remote

import (
	"context"
	"slices"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// List returns the balancers of the reachable hosts, without duplicates.
func (p *Provider) List(ctx context.Context) ([]provider.Ref, error) {
	hosts, err := p.currentHosts()
	if err != nil {
		return nil, unlessNoHosts(err)
	}
	lists, err := callReachable(ctx, hosts, func(ctx context.Context, h *balancerHost) ([]provider.Ref, error) { return h.list(ctx) })
	refs := slices.Concat(lists...)
	slices.SortFunc(refs, func(a, b provider.Ref) int { return strings.Compare(a.ID, b.ID) })
	return slices.Compact(refs), err
}

// ListByPlace returns the balancers of each reachable host. Each host is one place (see
// config.PlaceLister).
func (p *Provider) ListByPlace(ctx context.Context) (map[string][]provider.Ref, error) {
	type listing struct {
		place string
		refs  []provider.Ref
	}
	term := fencing.TermFrom(ctx)
	hosts, err := p.currentHosts()
	if err != nil {
		return nil, unlessNoHosts(err)
	}
	listings, err := callReachable(ctx, hosts, func(ctx context.Context, h *balancerHost) (l listing, err error) {
		if l.refs, err = h.list(ctx); err == nil {
			l.place, err = h.place(ctx, term)
		}
		return l, err
	})
	if err != nil {
		return nil, err
	}
	byPlace := map[string][]provider.Ref{}
	for _, l := range listings {
		byPlace[l.place] = append(byPlace[l.place], l.refs...)
	}
	return byPlace, nil
}

// Places returns each host's key in ListByPlace. It fails unless all hosts answer.
func (p *Provider) Places(ctx context.Context) ([]string, error) {
	term := fencing.TermFrom(ctx)
	hosts, err := p.currentHosts()
	if err != nil {
		return nil, unlessNoHosts(err)
	}
	return callAll(ctx, hosts, func(ctx context.Context, h *balancerHost) (string, error) { return h.place(ctx, term) })
}

func (h *balancerHost) list(ctx context.Context) ([]provider.Ref, error) {
	reply, err := post[protocol.ListReply](ctx, h.client, protocol.PathList, struct{}{})
	return reply.Balancers, err
}

// place identifies a host by its epoch, which is random. The URL would not do, because two
// providers may reach one host under different URLs.
func (h *balancerHost) place(ctx context.Context, term int64) (string, error) {
	reply, err := h.ping(fencing.WithTerm(ctx, term))
	return "the host with epoch " + reply.Epoch, err
}
