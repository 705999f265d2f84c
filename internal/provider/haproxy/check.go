package haproxy

import (
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// maxIDLength keeps the escaped ID within a file name.
	maxIDLength = 64
	// maxNameLength keeps a backend's escaped name within a runtime command.
	maxNameLength = 253
	// maxSeconds is the longest of HAProxy's timers, which count milliseconds in 31 bits.
	maxSeconds = (1<<31 - 1) / 1000
	maxWeight  = 256
)

// checkSpec refuses any spec that cannot be rendered faithfully.
func checkSpec(host hostlb.Host, spec provider.Spec) error {
	if err := host.Check(spec); err != nil {
		return err
	}
	if err := checkListeners(spec.Listeners, host.Addresses(spec)); err != nil {
		return err
	}
	if slices.ContainsFunc(spec.SourceRanges, func(p netip.Prefix) bool { return !p.IsValid() }) {
		return provider.Unsupported("spec.sourceRanges: each must be a CIDR")
	}
	if _, err := balanceLines(&spec); err != nil {
		return err
	}
	if idle := spec.IdleTimeoutSeconds; idle != nil && (*idle < 1 || *idle > maxSeconds) {
		return provider.Unsupported("spec.idleTimeoutSeconds: HAProxy takes from 1 to %d", maxSeconds)
	}
	if spec.DrainTimeout() < 0 {
		return provider.Unsupported("spec.drainTimeoutSeconds: must not be negative")
	}
	_, err := newHealthCheck(spec.HealthCheck)
	return err
}

func checkListeners(listeners []provider.Listener, addresses []netip.Addr) error {
	if len(listeners) == 0 {
		return provider.Unsupported("spec.ports: a balancer needs a port")
	}
	seen := map[uint16]bool{}
	for _, listener := range listeners {
		if listener.Port == 0 || seen[listener.Port] {
			return provider.Unsupported("spec.ports: port %d must be from 1 to 65535, and listed once", listener.Port)
		}
		seen[listener.Port] = true
	}
	for i, address := range addresses {
		for _, other := range addresses[:i] {
			if hostlb.Overlap(netip.AddrPortFrom(address, 0), netip.AddrPortFrom(other, 0)) {
				return provider.Unsupported("spec.addresses: %s and %s overlap", other, address)
			}
		}
	}
	return nil
}

// balanceLines returns the settings that choose a backend.
func balanceLines(spec *provider.Spec) ([]string, error) {
	switch spec.SessionAffinity {
	case "", v1alpha1.SessionAffinityNone:
	case v1alpha1.SessionAffinityClientIP:
		if spec.Algorithm != "" {
			return nil, provider.Unsupported("spec.algorithm: under sessionAffinity ClientIP, HAProxy picks a backend by the client's address alone; unset one of the two")
		}
		// Any other kind of hash rules out adding servers at run time.
		return []string{"balance source", "hash-type consistent"}, nil
	default:
		return nil, provider.Unsupported("spec.sessionAffinity: %q is unknown", spec.SessionAffinity)
	}
	switch spec.Algorithm {
	case "", v1alpha1.AlgorithmRoundRobin:
		return []string{"balance roundrobin"}, nil
	case v1alpha1.AlgorithmLeastConnections:
		return []string{"balance leastconn"}, nil
	}
	return nil, provider.Unsupported("spec.algorithm: %q is unknown", spec.Algorithm)
}
