// Package discovery keeps a PeerEndpoint for each member of a control-plane
// component. A Source says who the members are and how each is doing; the Loop
// does the rest in the same way for all sources.
package discovery

import (
	"context"
	"net/netip"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Member is one server of a component.
type Member struct {
	// Name is that of its PeerEndpoint.
	Name string

	// Addresses has at most one address of each family. The first is checked.
	Addresses []netip.Addr
	Ports     []v1alpha1.PeerPort
	Hostname  string

	// Annotations hold what the spec has no field for. Only the keys that the
	// loop's Config lists are stored. A user can edit them, so they must never
	// decide where a connection goes.
	Annotations map[string]string

	// NotReady, if not empty, is why the list alone rules the member out.
	NotReady string
}

// Endpoint returns the first address with the named port.
func (m Member) Endpoint(portName string) (netip.AddrPort, bool) {
	for _, port := range m.Ports {
		if port.Name == portName && len(m.Addresses) > 0 {
			return netip.AddrPortFrom(m.Addresses[0], uint16(port.Port)), true
		}
	}
	return netip.AddrPort{}, false
}

// Source knows the members of one component.
type Source interface {
	// List returns all the members, or an error. Known holds those that have a
	// PeerEndpoint, so the source can ask them when its usual way is closed.
	// Calls are never concurrent, and must bound their own time.
	List(ctx context.Context, known []Member) ([]Member, error)

	// Checker returns a checker for the member, without doing I/O.
	Checker(member Member) Checker
}

// Checker checks one member, from one goroutine.
type Checker interface {
	// Check returns nil if the member is healthy. It also returns the member's
	// version if it has learned it, whatever the verdict.
	Check(ctx context.Context) (version string, err error)

	// Close drops the connection.
	Close()
}
