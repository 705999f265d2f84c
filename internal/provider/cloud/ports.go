package cloud

import (
	"fmt"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// choosePorts picks one backend port for each listener, which is all that a cloud
// can take, and narrows the set to the backends that listen there. The ports are
// those of most Ready backends, so a move to a new port takes effect half way.
func choosePorts(spec provider.Spec, backends []provider.Backend, all *nodeSet, current []int32) ([]int32, *nodeSet) {
	if spec.Service != nil || !slices.ContainsFunc(spec.Listeners, dependsOnBackend) {
		return portsWithoutBackends(spec), all
	}
	voters := all.backends
	if len(voters) == 0 {
		// With nothing to send to, a change of port would only churn the balancer.
		if len(current) == len(spec.Listeners) {
			return current, all
		}
		for i := range backends {
			voters = append(voters, &backends[i])
		}
	}
	ports, best := portsWithoutBackends(spec), 0
	votes, complete := map[string]int{}, true
	for _, backend := range voters {
		own := portsOf(backend, spec.Listeners)
		if slices.Contains(own, 0) {
			complete = false
			continue
		}
		key := fmt.Sprint(own)
		votes[key]++
		if n := votes[key]; n > best || n == best && slices.Equal(own, current) {
			ports, best = own, n
		}
	}
	if len(votes) <= 1 && complete {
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
	return ports, set.seal()
}

// portsOf has 0 for a port that the backend lacks.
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

// portsWithoutBackends lets a listener's own port stand in for one that only a
// backend could tell. A Service that has no node port keeps its 0.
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
