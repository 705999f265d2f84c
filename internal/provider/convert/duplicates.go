package convert

import (
	"fmt"
	"net/netip"
	"slices"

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

// MuteDuplicates leaves traffic to only one of the backends with one destination: the first in candidates,
// which are indexes. The others stay listed at weight 0, so that a change of winner cuts no connection.
// It copies backends before any change, since bindings share the slice.
func MuteDuplicates(backends []provider.Backend, candidates []int, spec *provider.Spec, targetsInstances bool) (_ []provider.Backend, muted []v1alpha1.SkippedBackend) {
	winners := map[destination]string{}
	for _, i := range candidates {
		name, own := backends[i].Name, destinations(&backends[i], spec, targetsInstances)
		taken := slices.IndexFunc(own, func(d destination) bool { return winners[d] != "" })
		if taken < 0 {
			for _, d := range own {
				winners[d] = name
			}
			continue
		}
		if muted == nil {
			backends = slices.Clone(backends)
		}
		backends[i].Weight = 0
		muted = append(muted, v1alpha1.SkippedBackend{
			Name: name, Reason: v1alpha1.ReasonDuplicateAddress,
			Message: fmt.Sprintf("%s has the same address, %s, and the same ports", winners[own[taken]], own[taken].address),
		})
	}
	return backends, muted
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
