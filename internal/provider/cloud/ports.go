package cloud

import (
	"fmt"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// choosePorts picks one backend port for each listener, because a Service has only one node
// port for each. It returns the ports, and the backends that listen on them.
//
// It picks the ports that most Ready backends use, and keeps the current ones on a tie. So
// when peers move to a new port one by one, the balancer follows once more than half have
// moved.
func choosePorts(spec provider.Spec, backends []provider.Backend, all *nodeSet, current []int32) ([]int32, *nodeSet) {
	if spec.Service != nil || !slices.ContainsFunc(spec.Listeners, dependsOnBackend) {
		return portsWithoutBackends(spec), all
	}
	candidates := all.backends
	if len(candidates) == 0 {
		// No backend is Ready, so changing the ports would reconfigure the balancer for
		// nothing.
		if len(current) == len(spec.Listeners) {
			return current, all
		}
		for i := range backends {
			candidates = append(candidates, &backends[i])
		}
	}
	ports, mostVotes := portsWithoutBackends(spec), 0
	votes, allHavePorts := map[string]int{}, true
	for _, backend := range candidates {
		own := portsOf(backend, spec.Listeners)
		if slices.Contains(own, 0) {
			allHavePorts = false
			continue
		}
		key := fmt.Sprint(own)
		votes[key]++
		if n := votes[key]; n > mostVotes || n == mostVotes && slices.Equal(own, current) {
			ports, mostVotes = own, n
		}
	}
	if len(votes) <= 1 && allHavePorts {
		return ports, all
	}

	set := &nodeSet{skipped: slices.Clone(all.skipped)}
	for i, backend := range all.backends {
		switch own := portsOf(backend, spec.Listeners); {
		case slices.Contains(own, 0):
			set.skipped = append(set.skipped, v1alpha1.SkippedBackend{
				Name: backend.Name, Reason: v1alpha1.ReasonNoTargetPort, Message: "it has no port to match a targetPort",
			})
		case !slices.Equal(own, ports):
			set.skipped = append(set.skipped, v1alpha1.SkippedBackend{
				Name: backend.Name, Reason: v1alpha1.ReasonPortMismatch,
				Message: fmt.Sprintf("a cloud sends to the same ports on every backend: it uses %v, and this one has %v", ports, own),
			})
		default:
			set.add(backend, all.nodes[i])
		}
	}
	return ports, set.finish()
}

// portsOf returns the backend's target port for each listener, or 0 where it has none.
func portsOf(backend *provider.Backend, listeners []provider.Listener) []int32 {
	ports := make([]int32, len(listeners))
	for i, listener := range listeners {
		port, _ := backend.TargetPort(listener)
		ports[i] = int32(port)
	}
	return ports
}

func dependsOnBackend(listener provider.Listener) bool {
	return fixedPort(listener) == 0
}

// fixedPort is the listener's target port if that is a number, and else 0.
func fixedPort(listener provider.Listener) int32 {
	if listener.TargetPort == nil {
		return 0
	}
	port, _ := new(provider.Backend).TargetPort(listener)
	return int32(port)
}

// portsWithoutBackends returns the backend ports as far as the spec alone gives them. Where
// the port depends on the backend, it uses the listener's own port. For a real Service with no
// node port, it returns 0.
func portsWithoutBackends(spec provider.Spec) []int32 {
	ports := make([]int32, len(spec.Listeners))
	for i, listener := range spec.Listeners {
		ports[i] = fixedPort(listener)
		if ports[i] == 0 && spec.Service == nil {
			ports[i] = int32(listener.Port)
		}
	}
	return ports
}
