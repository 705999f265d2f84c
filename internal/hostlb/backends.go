package hostlb

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Route is how one listener reaches one backend.
type Route struct {
	Target netip.AddrPort
	// CheckPort is the port of the health check, if the spec has one.
	CheckPort uint16
}

// Routes returns a backend's route for each listener of the spec, or else why it must be skipped.
func (h Host) Routes(spec *provider.Spec, backend *provider.Backend) ([]Route, *v1alpha1.SkippedBackend) {
	skip := func(reason, format string, args ...any) ([]Route, *v1alpha1.SkippedBackend) {
		return nil, &v1alpha1.SkippedBackend{Name: backend.Name, Reason: reason, Message: fmt.Sprintf(format, args...)}
	}
	if len(backend.Addresses) == 0 {
		return skip(v1alpha1.ReasonUnusableAddress, "it has no address")
	}
	own := h.Addresses(*spec)
	routes := make([]Route, len(spec.Listeners))
	for i, listener := range spec.Listeners {
		port, ok := backend.TargetPort(listener)
		if !ok {
			return skip(v1alpha1.ReasonNoTargetPort, "it has no TCP port for the binding's port %d", listener.Port)
		}
		route := Route{Target: netip.AddrPortFrom(backend.Addresses[0].Unmap(), port), CheckPort: port}
		for _, address := range own {
			// One connection would go round until the descriptors ran out.
			if slices.ContainsFunc(spec.Listeners, func(own provider.Listener) bool {
				return own.Port == port && h.catches(netip.AddrPortFrom(address, port), route.Target)
			}) {
				return skip(v1alpha1.ReasonUnusableAddress, "%s is the balancer's own listener", route.Target)
			}
		}
		if spec.HealthCheck != nil {
			if named := probe.Port(spec.HealthCheck); named != nil {
				if route.CheckPort, ok = backend.Port(*named, v1alpha1.ProtocolTCP); !ok {
					return skip(v1alpha1.ReasonNoTargetPort, "it has no TCP port %q for spec.healthCheck", named.String())
				}
			}
		}
		routes[i] = route
	}
	return routes, nil
}
