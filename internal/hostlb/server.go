package hostlb

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Unlisted is the state of a server that the last request did not have, because its backend
// or listener has gone or its target has moved. It stays only until its connections have ended.
const Unlisted provider.BackendState = "Unlisted"

// These are the API's limits. They also keep a server within what HAProxy's commands take.
const (
	maxNameLength = 253
	maxWeight     = 256
)

const noTargetPort = "it has no %s port for the binding's port %d"

// ServerID identifies a server by where its traffic goes. A backend that moves to another
// address or port is a new server, and the old one drains. No other change makes a new server.
type ServerID struct {
	Listener uint16         `json:"listener"`
	Backend  string         `json:"backend"`
	Target   netip.AddrPort `json:"target"`
}

// Server is one backend behind one listener.
type Server struct {
	ServerID
	// CheckPort is where the health check goes. With no check, it is the target's port.
	CheckPort uint16 `json:"checkPort"`
	// FirstCheckPort is the CheckPort that the server was created with, or 0 if that is the same.
	// HAProxy's name for the server is derived from it.
	FirstCheckPort uint16 `json:"firstCheckPort,omitempty"`
	// Number is the server's place on a hash ring. A driver that has one
	// assigns it while it is 0, and the server then keeps it.
	Number int                   `json:"number"`
	State  provider.BackendState `json:"state"`
	Weight int32                 `json:"weight"`
	// Standby servers get new connections only while no other server of their listener does.
	Standby bool `json:"standby,omitempty"`
	// DrainingSince is set from when the server stops being Ready until its connections have ended.
	DrainingSince time.Time `json:"drainingSince,omitzero"`
}

// EffectiveWeight is the server's share of new connections: 0 unless it is Ready.
func (s *Server) EffectiveWeight() int {
	if s.State != provider.BackendReady {
		return 0
	}
	return int(s.Weight)
}

// CutsOnFailedCheck reports whether a failed health check ends the server's connections,
// unless the spec keeps them. A drain is left to finish.
func (s *Server) CutsOnFailedCheck() bool {
	return s.State == provider.BackendReady || s.State == provider.BackendNotReady
}

// serversOf fills in a backend's server for each listener, or returns why the backend must be skipped.
func (h Host) serversOf(spec *provider.Spec, own []Socket, backend *provider.Backend, servers []Server) *v1alpha1.SkippedBackend {
	skip := func(reason, format string, args ...any) *v1alpha1.SkippedBackend {
		return &v1alpha1.SkippedBackend{Name: backend.Name, Reason: reason, Message: fmt.Sprintf(format, args...)}
	}
	if len(backend.Name) > maxNameLength || !Printable(backend.Name) || backend.Weight < 0 || backend.Weight > maxWeight {
		return skip(v1alpha1.ReasonUnsupported, "this provider takes names of up to %d printable characters, and weights up to %d", maxNameLength, maxWeight)
	}
	if len(backend.Addresses) == 0 {
		return skip(v1alpha1.ReasonUnusableAddress, "it has no address")
	}
	first := slices.IndexFunc(backend.Addresses, func(a netip.Addr) bool { return servesFamily(spec, a) })
	if first < 0 {
		return skip(v1alpha1.ReasonUnusableAddress, "it has no %s address, and the Service has no other family", spec.Service.IPFamilies[0])
	}
	address := backend.Addresses[first].Unmap()
	// A zone is free text, and to HAProxy the unspecified address means wherever the client was going.
	if !address.IsValid() || address.Zone() != "" || address.IsUnspecified() {
		return skip(v1alpha1.ReasonUnusableAddress, "this provider cannot send to %q", address)
	}
	for i, listener := range spec.Listeners {
		port, ok := backend.TargetPort(listener)
		if !ok {
			return skip(v1alpha1.ReasonNoTargetPort, noTargetPort, listener.Protocol, listener.Port)
		}
		target := netip.AddrPortFrom(address, port)
		if h.loopsBack(own, Socket{target, listener.Protocol}) {
			return skip(v1alpha1.ReasonUnusableAddress, "%s is the balancer's own listener", target)
		}
		checkPort := port
		if spec.HealthCheck != nil {
			if named := probe.Port(spec.HealthCheck); named != nil {
				if checkPort, ok = backend.Port(*named, v1alpha1.ProtocolTCP); !ok {
					return skip(v1alpha1.ReasonNoTargetPort, "it has no TCP port %q for spec.healthCheck", named.String())
				}
			}
		}
		servers[i] = Server{ServerID: ServerID{listener.Port, backend.Name, target}, CheckPort: checkPort, State: backend.State, Weight: backend.Weight, Standby: backend.Standby}
	}
	return nil
}

// servesFamily reports whether backends can be reached in the address's family. kube-proxy opens a node port only in its Service's families.
func servesFamily(spec *provider.Spec, address netip.Addr) bool {
	family := cidr.FamilyOf(address.Unmap())
	return spec.Service == nil || len(spec.Service.IPFamilies) == 0 || slices.Contains(spec.Service.IPFamilies, family)
}

// Printable reports whether text is all printable ASCII.
func Printable(text string) bool {
	for i := range len(text) {
		if text[i] < ' ' || text[i] > '~' {
			return false
		}
	}
	return true
}

// setServers gives a balancer a server for each usable backend and listener, and keeps the others of old as Unlisted.
// A drain keeps the time at which it began, so neither a repeated request nor another state prolongs it.
func (h Host) setServers(b, old *Balancer, now time.Time) {
	before := old.Servers
	b.Servers, b.positions = slices.Clone(before), make([]int32, 0, len(b.Backends)*len(b.Spec.Listeners))
	for i := range b.Servers {
		s := &b.Servers[i]
		if s.State = Unlisted; s.DrainingSince.IsZero() {
			s.DrainingSince = now
		}
	}
	// Most requests change only states and weights. Each server is then where it was, and needs no index.
	var index map[ServerID]int
	find := func(id *ServerID) (int, bool) {
		if j, ok := old.position(len(b.positions)); ok && before[j].ServerID == *id {
			return j, true
		}
		if index == nil {
			index = indexServers(before)
		}
		j, known := index[*id]
		return j, known
	}
	own, wanted, sameSpec := b.Sockets(), make([]Server, len(b.Spec.Listeners)), reflect.DeepEqual(&b.Spec, &old.Spec)
	for i := range b.Backends {
		backend := &b.Backends[i]
		if sameSpec && i < len(old.Backends) && untouched(&old.Backends[i], backend) && h.keepServers(b, old, own, backend.Name) {
			continue
		}
		if skipped := h.serversOf(&b.Spec, own, backend, wanted); skipped != nil {
			b.Skipped = append(b.Skipped, *skipped)
			continue
		}
		for k := range wanted {
			s := &wanted[k]
			j, known := find(&s.ServerID)
			if !known {
				j = len(b.Servers)
				index[s.ServerID], b.Servers = j, append(b.Servers, *s)
			} else if j < len(before) {
				s.inherit(&before[j], now)
				b.Servers[j] = *s
			}
			b.positions = append(b.positions, int32(j))
		}
	}
}

// position returns where in Servers the last request's nth server probably is.
func (b *Balancer) position(n int) (j int, ok bool) {
	if n >= len(b.positions) {
		return 0, false
	}
	j = int(b.positions[n])
	return j, j < len(b.Servers) && b.Servers[j].State != Unlisted
}

// untouched tells whether two backends are sure to have the same servers. It goes by whether they
// share their addresses and ports, because to read those for thousands of backends is most of the cost.
func untouched(a, b *provider.Backend) bool {
	return a.Name == b.Name && a.State == b.State && a.Weight == b.Weight && a.Standby == b.Standby && sameSlice(a.Addresses, b.Addresses) && sameSlice(a.Ports, b.Ports)
}

func sameSlice[T any](a, b []T) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }

// keepServers lists an untouched backend's servers again as they were. If they are not where expected, it does nothing and returns false.
func (h Host) keepServers(b, old *Balancer, own []Socket, backend string) bool {
	first := len(b.positions)
	for k, listener := range b.Spec.Listeners {
		j, ok := old.position(first + k)
		if !ok {
			return false
		}
		// The machine may have gained the backend's address since.
		if s := &old.Servers[j]; s.Backend != backend || s.Listener != listener.Port || h.loopsBack(own, Socket{s.Target, listener.Protocol}) {
			return false
		}
	}
	for _, j := range old.positions[first:][:len(b.Spec.Listeners)] {
		b.Servers[j], b.positions = old.Servers[j], append(b.positions, j)
	}
	return true
}

func indexServers(servers []Server) map[ServerID]int {
	index := make(map[ServerID]int, len(servers))
	for i := range servers {
		// The first release made a second server when a check's port changed, so its
		// state can have an ID twice. The listed one goes on, and the other stays Unlisted.
		if s := &servers[i]; s.State != Unlisted {
			index[s.ServerID] = i
		} else if _, twice := index[s.ServerID]; !twice {
			index[s.ServerID] = i
		}
	}
	return index
}

// inherit takes over from the server's last snapshot what a request does not say.
func (s *Server) inherit(old *Server, now time.Time) {
	s.Number = old.Number
	if first := cmp.Or(old.FirstCheckPort, old.CheckPort); first != s.CheckPort {
		s.FirstCheckPort = first
	}
	switch {
	case s.State == provider.BackendReady:
	case old.State == provider.BackendReady:
		s.DrainingSince = now
	default:
		s.DrainingSince = old.DrainingSince
	}
}
