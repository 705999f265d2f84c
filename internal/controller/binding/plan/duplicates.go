package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// destination is where a backend's traffic goes. Backends with the same one are duplicates.
type destination struct {
	address netip.Addr
	// ports has the target port of each listener, packed so that it can be part of a map key.
	ports string
	// providerID and nodeName are set only for a cloud, which sends to instances.
	providerID, nodeName string
}

// For completes the plan for a spec. Of the backends with one destination only one takes
// traffic. The others stay listed at weight 0, so that a change of winner cuts no connection.
func (p Plan) For(source *v1alpha1.LBBindingSpec, targetsInstances bool) *Plan {
	p.Source, p.Spec = source, ProviderSpec(source)
	s := p.History.seen
	// The indexes are in order of name, which settles a tie.
	candidates := slices.SortedStableFunc(slices.Values(s.SharingAddresses()), func(a, b int) int {
		return cmp.Or(cmp.Compare(p.precedence(a), p.precedence(b)), s.Members[a].Created.Compare(s.Members[b].Created))
	})
	winners := map[destination]string{}
	for _, i := range candidates {
		name, own := p.Backends[i].Name, destinations(&p.Backends[i], &p.Spec, targetsInstances)
		taken := slices.IndexFunc(own, func(d destination) bool { return winners[d] != "" })
		if taken < 0 {
			for _, d := range own {
				winners[d] = name
			}
			continue
		}
		if p.Duplicates == nil {
			// Other bindings share the slice.
			p.Backends = slices.Clone(p.Backends)
		}
		p.Backends[i].Weight = 0
		p.Duplicates = append(p.Duplicates, v1alpha1.SkippedBackend{
			Name: name, Reason: v1alpha1.ReasonDuplicateAddress,
			Message: fmt.Sprintf("%s has the same address, %s, and the same ports", winners[own[taken]], own[taken].address),
		})
	}
	return &p
}

// precedence is lowest for the backend that should win among duplicates.
func (p *Plan) precedence(i int) int {
	switch backend := &p.Backends[i]; {
	case backend.State != provider.BackendReady || backend.Weight == 0:
		return 2
	case p.History.seen.Members[i].Signal == membership.Lost:
		// It is Ready only because onLivenessLoss keeps it.
		return 1
	default:
		return 0
	}
}

// destinations returns none for a backend that lacks a port. The provider will skip
// that one, so it must not win over a backend that works.
func destinations(backend *provider.Backend, spec *provider.Spec, targetsInstances bool) []destination {
	if spec.HealthCheck != nil {
		if port := probe.Port(spec.HealthCheck); port != nil {
			if _, ok := backend.Port(*port, v1alpha1.ProtocolTCP); !ok {
				return nil
			}
		}
	}
	var ports []byte
	for _, listener := range spec.Listeners {
		port, ok := backend.TargetPort(listener)
		if !ok {
			return nil
		}
		ports = append(ports, byte(port>>8), byte(port))
	}
	all := make([]destination, len(backend.Addresses))
	for i, address := range backend.Addresses {
		all[i] = destination{address: address, ports: string(ports)}
		if targetsInstances {
			all[i].providerID, all[i].nodeName = backend.ProviderID, backend.NodeName
		}
	}
	return all
}
