//go:build !providerless

package aws

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"
	servicehelpers "k8s.io/cloud-provider/service/helpers"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// createOnlyParameters are read only when upstream creates a network balancer.
var createOnlyParameters = []string{
	upstream.ServiceAnnotationLoadBalancerSubnets,
	upstream.ServiceAnnotationLoadBalancerEIPAllocations,
	upstream.ServiceAnnotationLoadBalancerPrivateIPv4Addresses,
}

// checkSpec refuses a new balancer or an edit that AWS cannot honour. It never refuses the
// spec that is already applied, because that balancer must keep getting backend updates.
func checkSpec(call cloud.Call, ranges sourceRanges, existing *balancer) error {
	if existing != nil && call.Previous == nil {
		return nil
	}
	if len(ranges.ipv6) > 0 && len(ranges.ipv4) == 0 {
		return provider.Unsupported("spec.sourceRanges: an aws balancer has only IPv4 addresses, so IPv6 ranges alone admit nobody; add an IPv4 range")
	}
	if existing == nil {
		return nil
	}
	was, now := call.Previous.Parameters, call.Spec.Parameters
	// Allow an edit that makes the parameter match the balancer's actual scheme.
	if scheme := schemeOf(now); scheme != schemeOf(was) && scheme != existing.scheme {
		return provider.Unsupported("spec.parameters[%s]: aws cannot make an %s balancer %s; restore the value, or delete the binding and create it again",
			upstream.ServiceAnnotationLoadBalancerInternal, existing.scheme, scheme)
	}
	for _, key := range createOnlyParameters {
		if isNetwork(call.Service) && was[key] != now[key] {
			return provider.Unsupported("spec.parameters[%s]: this applies only when a network balancer is created; restore the value, or delete the binding and create it again", key)
		}
	}
	return nil
}

func schemeOf(parameters map[string]string) string {
	if value := parameters[upstream.ServiceAnnotationLoadBalancerInternal]; value == "" || value == "false" {
		return schemePublic
	}
	return schemeInternal
}

// sourceRanges are the ranges that the user set, sorted within each IP family. Both lists are
// empty if the user set none.
type sourceRanges struct{ ipv4, ipv6 []netip.Prefix }

// sourceRangesOf reads the Service's field, or else its annotation.
func sourceRangesOf(service *corev1.Service) (sourceRanges, error) {
	var ranges sourceRanges
	if len(service.Spec.LoadBalancerSourceRanges) == 0 && strings.TrimSpace(service.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]) == "" {
		return ranges, nil
	}
	networks, err := servicehelpers.GetLoadBalancerSourceRanges(service)
	if err != nil {
		return ranges, err
	}
	for _, text := range slices.Sorted(slices.Values(networks.StringSlice())) {
		switch prefix, err := cidr.Parse(text); {
		case err != nil:
			return ranges, err
		case prefix.Addr().Is4():
			ranges.ipv4 = append(ranges.ipv4, prefix)
		default:
			ranges.ipv6 = append(ranges.ipv6, prefix)
		}
	}
	return ranges, nil
}

func (r sourceRanges) empty() bool { return len(r.ipv4) == 0 && len(r.ipv6) == 0 }

func (r sourceRanges) cover(source netip.Prefix) bool {
	return slices.ContainsFunc(r.ipv4, func(own netip.Prefix) bool { return own.Bits() <= source.Bits() && own.Contains(source.Addr()) })
}

// dropIPv6 removes the ranges that upstream would put in an IPv4 rule, which AWS
// rejects. It never empties the list, since an empty one admits everyone.
func (r sourceRanges) dropIPv6(service *corev1.Service) {
	if len(r.ipv4) == 0 || len(r.ipv6) == 0 {
		return
	}
	service.Spec.LoadBalancerSourceRanges = nil
	for _, prefix := range r.ipv4 {
		service.Spec.LoadBalancerSourceRanges = append(service.Spec.LoadBalancerSourceRanges, prefix.String())
	}
}
