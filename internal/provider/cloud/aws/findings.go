//go:build !providerless

package aws

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
)

// observedState is what the guard reads back from AWS after a call.
type observedState struct {
	balancer *balancer
	// targets are the IDs of the registered instances.
	targets sets.Set[string]
	// instances has the instance of each of the call's Nodes, by ID.
	instances map[string]instance

	// These are set only for a network balancer.
	listeners []listener
	rules     []rule
}

// unusedNodes maps the provider ID of each Node that gets no traffic to the reason.
func (a *account) unusedNodes(call cloud.Call, state *observedState) map[string]string {
	unused := map[string]string{}
	for _, node := range call.Nodes {
		id, err := instanceID(node)
		instance, exists := state.instances[id]
		switch zones := state.balancer.zones; {
		case err != nil:
			unused[node.Spec.ProviderID] = err.Error()
		case !state.targets.Has(id) && !exists:
			unused[node.Spec.ProviderID] = fmt.Sprintf("the account has no instance %s in this region", id)
		case !state.targets.Has(id):
			unused[node.Spec.ProviderID] = a.whyNotRegistered(call, id)
		case exists && len(zones) > 0 && !slices.Contains(zones, instance.zone):
			unused[node.Spec.ProviderID] = fmt.Sprintf("instance %s is in %s, and the balancer sends traffic only to %s", id, instance.zone, strings.Join(zones, ", "))
		}
	}
	return unused
}

func (a *account) whyNotRegistered(call cloud.Call, id string) string {
	cluster := cmp.Or(a.config.Global.KubernetesClusterID, a.config.Global.KubernetesClusterTag, "CLUSTER-ID")
	why := fmt.Sprintf("instance %s was not registered: it needs the tag %s%s", id, upstream.TagNameKubernetesClusterPrefix, cluster)
	if key := upstream.ServiceAnnotationLoadBalancerTargetNodeLabels; call.Service.Annotations[key] != "" {
		why += ", and a Node with the labels in the parameter " + key
	}
	return why
}

// problems lists how the balancer differs from its spec, the most harmful first.
func (a *account) problems(call cloud.Call, ranges sourceRanges, state *observedState) []string {
	var problems []string
	if actual, wanted := state.balancer.scheme, schemeOf(call.Service.Annotations); actual != wanted {
		problems = append(problems, fmt.Sprintf("spec.parameters[%s]: the balancer is %s, and aws cannot make it %s; change the value, or delete the binding and create it again",
			upstream.ServiceAnnotationLoadBalancerInternal, actual, wanted))
	}
	if isNetwork(call.Service) {
		if problem := a.sourceRangeProblem(call, ranges, state); problem != "" {
			problems = append(problems, "spec.sourceRanges: "+problem)
		}
	}
	for i, l := range state.listeners {
		if j := slices.IndexFunc(state.listeners[:i], func(other listener) bool {
			return other.backendPort == l.backendPort && other.healthCheck != l.healthCheck
		}); j >= 0 {
			problems = append(problems, fmt.Sprintf("spec.ports: %d and %d share a backend port, so only one took the new health check; remove one from the list, wait until that is applied, and add it again",
				state.listeners[j].port, l.port))
			break
		}
	}
	if len(ranges.ipv6) > 0 {
		problems = append(problems, fmt.Sprintf("spec.sourceRanges: %v have no effect, because an aws balancer has only IPv4 addresses", ranges.ipv6))
	}
	return problems
}

// sourceRangeProblem explains why clients outside spec.sourceRanges can reach the backends, or
// returns "" if they cannot. A network balancer preserves the client's address, so the
// instances' security group does the filtering.
func (a *account) sourceRangeProblem(call cloud.Call, ranges sourceRanges, state *observedState) string {
	unmanaged := a.config.Global.DisableSecurityGroupIngress
	switch {
	case ranges.empty() && unmanaged:
		return ""
	case ranges.empty() && call.Spec.Service != nil && state.balancer.scheme == schemePublic:
		// Kubernetes does the same for a public Service, and only a node port is opened.
		return ""
	case ranges.empty():
		return fmt.Sprintf("with none, the instances' security group opens the ports %v to 0.0.0.0/0, even for an internal balancer; list the clients' networks, or 0.0.0.0/0 if that is meant",
			sets.List(sets.New(backendPorts(call.Service)...)))
	case state.balancer.hasSecurityGroup:
		return ""
	case unmanaged:
		return "nothing enforces them, because the cloud's configuration sets DisableSecurityGroupIngress"
	case hidesClientIP(call.Service):
		return "nothing enforces them, because with preserve_client_ip.enabled=false the instances see only the balancer's addresses"
	}

	groups := sets.New[string]()
	for id := range state.targets {
		groups.Insert(state.instances[id].securityGroups...)
	}
	var wider []string
	for _, r := range state.rules {
		for _, port := range call.Service.Spec.Ports {
			samePort := r.port == port.NodePort && strings.EqualFold(r.protocol, string(port.Protocol))
			if samePort && r.forClients && r.owner != call.CloudName && groups.Has(r.group) && !ranges.cover(r.source) {
				wider = append(wider, fmt.Sprintf("%s also admits %s to port %d, for the balancer %s", r.group, r.source, r.port, r.owner))
			}
		}
	}
	if len(wider) == 0 {
		return ""
	}
	// Report one rule, and always the same one, so that the condition's message is stable.
	return "the security group " + slices.Min(wider) + "; balancers that share a backend port admit each other's clients"
}

// hidesClientIP reports whether the instances see the balancer's addresses instead of the
// clients'. The rule for health checks admits those addresses, so every client gets through.
func hidesClientIP(service *corev1.Service) bool {
	attributes := strings.Split(service.Annotations[upstream.ServiceAnnotationLoadBalancerTargetGroupAttributes], ",")
	return slices.ContainsFunc(attributes, func(a string) bool { return strings.TrimSpace(a) == "preserve_client_ip.enabled=false" })
}
