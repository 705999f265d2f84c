package haproxy

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// maxSeconds is the longest of HAProxy's timers, which count milliseconds in 31 bits.
	maxSeconds = (1<<31 - 1) / 1000
	// maxServiceLength bounds the name of a gRPC service.
	maxServiceLength = 253
)

// Check refuses any spec that cannot be rendered faithfully.
func (*driver) Check(spec provider.Spec) error {
	if slices.ContainsFunc(spec.SourceRanges, func(p netip.Prefix) bool { return !p.IsValid() }) {
		return provider.Unsupported("spec.sourceRanges: each must be a CIDR")
	}
	if idle := spec.IdleTimeoutSeconds; idle != nil && (*idle < 1 || *idle > maxSeconds) {
		return provider.Unsupported("spec.idleTimeoutSeconds: HAProxy takes from 1 to %d", maxSeconds)
	}
	if limit := spec.MaxConnectionsPerBackend; limit != nil && *limit < lowestLimit {
		return provider.Unsupported("spec.maxConnectionsPerBackend: must be at least %d", lowestLimit)
	}
	if spec.DrainTimeout() < 0 {
		return provider.Unsupported("spec.drainTimeoutSeconds: must not be negative")
	}
	_, balanceErr := balanceLines(&spec)
	_, checkErr := newHealthCheck(spec.HealthCheck, spec.KeepsFailedConnections())
	return cmp.Or(balanceErr, checkErr)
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
