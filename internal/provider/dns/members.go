package dns

import (
	"cmp"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The reasons for skipping a backend that the API does not define.
const (
	reasonInvalidName     = "InvalidName"
	reasonTooManyBackends = "TooManyBackends"
)

// member is a backend that is to be published.
type member struct {
	*provider.Backend
	label relativeName
}

// chooseMembers returns the backends to publish, each with a label of its own. Those that take connections
// come first, so that they win a contested label and are the last to be left out for lack of room.
func chooseMembers(d domain, balancer provider.Balancer, s settings) (members []member, skipped []v1alpha1.SkippedBackend) {
	var candidates []*provider.Backend
	// A backend that goes by its own name keeps it while it is away too, so that no other's hostname can redirect its clients.
	ownNames := sets.New[string]()
	for i := range balancer.Backends {
		backend := &balancer.Backends[i]
		if backend.Hostname == "" || backend.Hostname == backend.Name {
			ownNames.Insert(backend.Name)
		}
		if reason, message := whyUnusable(backend, balancer.Spec.Listeners); reason != "" {
			skipped = append(skipped, v1alpha1.SkippedBackend{Name: backend.Name, Reason: reason, Message: message})
		} else if takesNewConnections(backend) || s.publishNotReady {
			candidates = append(candidates, backend)
		}
	}
	slices.SortStableFunc(candidates, func(a, b *provider.Backend) int { return cmp.Compare(srvPriority(a), srvPriority(b)) })

	used := sets.New[relativeName]()
	for _, backend := range candidates {
		label := relativeName(cmp.Or(backend.Hostname, backend.Name))
		if !label.isMember() || used.Has(label) || backend.Hostname != backend.Name && ownNames.Has(backend.Hostname) {
			label = hashedLabel(backend.Name)
		}
		switch {
		case used.Has(label):
			skipped = append(skipped, v1alpha1.SkippedBackend{
				Name: backend.Name, Reason: v1alpha1.ReasonConflict, Message: "another backend has the name " + withoutDot(d.absolute(label)),
			})
		case !d.fits(label):
			skipped = append(skipped, v1alpha1.SkippedBackend{Name: backend.Name, Reason: reasonInvalidName, Message: d.tooLong(label)})
		default:
			used.Insert(label)
			members = append(members, member{backend, label})
		}
	}
	return members, skipped
}

func whyUnusable(backend *provider.Backend, listeners []provider.Listener) (reason, message string) {
	for _, listener := range listeners {
		if _, ok := backend.TargetPort(listener); !ok {
			return v1alpha1.ReasonNoTargetPort, fmt.Sprintf("it has no port for the binding's port %d", listener.Port)
		}
	}
	if len(backend.Addresses) == 0 {
		return v1alpha1.ReasonUnusableAddress, "it has no address"
	}
	return "", ""
}

// srvPriority has a client prefer the Ready members, when publishNotReadyAddresses publishes others too.
func srvPriority(backend *provider.Backend) uint16 {
	if takesNewConnections(backend) {
		return 0
	}
	return 1
}

func takesNewConnections(backend *provider.Backend) bool {
	return backend.State == provider.BackendReady && backend.Weight > 0
}
