package hostlb

// This file decides who has a port. A balancer claims its sockets for as long as it exists,
// even while it is parked. Between a balancer and another program, the kernel decides.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Socket is an address, port and protocol that a balancer listens on.
type Socket struct {
	netip.AddrPort
	Protocol v1alpha1.Protocol
}

// String is for messages. It names the protocol unless that is TCP.
func (s Socket) String() string {
	if s.Protocol == v1alpha1.ProtocolTCP {
		return s.AddrPort.String()
	}
	return fmt.Sprintf("%s/%s", s.AddrPort, s.Protocol)
}

// Overlaps reports whether two sockets cannot both listen.
func (s Socket) Overlaps(other Socket) bool {
	return s.Protocol == other.Protocol && s.Port() == other.Port() && addressesOverlap(s.Addr(), other.Addr())
}

// addressesOverlap allows for wildcards: 0.0.0.0 covers IPv4, and :: covers both families.
func addressesOverlap(a, b netip.Addr) bool {
	covers := func(wide, narrow netip.Addr) bool { return wide.IsUnspecified() && (wide.Is6() || narrow.Is4()) }
	return a == b || covers(a, b) || covers(b, a)
}

func socketsOf(listeners []provider.Listener, addresses []netip.Addr) []Socket {
	var sockets []Socket
	for _, listener := range listeners {
		for _, address := range addresses {
			sockets = append(sockets, Socket{netip.AddrPortFrom(address, listener.Port), listener.Protocol})
		}
	}
	return sockets
}

// checkOwnSockets refuses a spec that has no socket, or whose sockets overlap each other.
func checkOwnSockets(listeners []provider.Listener, addresses []netip.Addr) error {
	if len(listeners) == 0 {
		return provider.Unsupported("spec.ports: a balancer needs a port")
	}
	for i, l := range listeners {
		if l.Port == 0 || slices.ContainsFunc(listeners[:i], func(other provider.Listener) bool { return other.Port == l.Port && other.Protocol == l.Protocol }) {
			return provider.Unsupported("spec.ports: port %d must be from 1 to 65535, and listed once", l.Port)
		}
	}
	for i, address := range addresses {
		if j := slices.IndexFunc(addresses[:i], func(other netip.Addr) bool { return addressesOverlap(address, other) }); j >= 0 {
			return provider.Unsupported("spec.addresses: %s and %s overlap", addresses[j], address)
		}
	}
	return nil
}

// Admit prepares a change, and refuses it if it needs a socket that another balancer claims.
// pending is the changes that were admitted and are not yet applied: they claim their new
// sockets, and keep their old ones in case they fail. If Admit returns false, it has finished the change.
func (s *State[B]) Admit(c *Change[B], pending ...*Change[B]) bool {
	if !s.Prepare(c) {
		return false
	}
	if c.Deletes() {
		return true
	}
	err := s.checkClaims(c.Next.Base(), pending)
	if err != nil {
		c.Finish(err)
	}
	return err == nil
}

func (s *State[B]) checkClaims(b *Balancer, pending []*Change[B]) error {
	open := s.OpenSockets(b.ID)
	for _, socket := range b.Sockets() {
		if !slices.Contains(open, socket) && s.claimedByOther(b.ID, socket, pending) {
			// The message does not name the other binding, which may belong to a different tenant.
			return provider.Conflict("%s is already in use by another binding; choose another port or address", socket)
		}
	}
	return nil
}

// checkSockets returns the refusal that a request would get for its sockets. It changes nothing.
func (e *Engine[B]) checkSockets(ctx context.Context, request *provider.Request) error {
	b := &Balancer{Ref: request.Ref, Spec: request.Spec, Addresses: e.state.host.addresses(request.Spec)}
	_, err := query(ctx, e, func() ([]struct{}, error) {
		return nil, cmp.Or(e.state.checkClaims(b, nil), b.CanListen(e.state.OpenSockets(b.ID)))
	})
	return err
}

func (s *State[B]) claimedByOther(id string, socket Socket, pending []*Change[B]) bool {
	claims := func(b *Balancer) bool { return b.ID != id && slices.ContainsFunc(b.Sockets(), socket.Overlaps) }
	for other := range s.onPort[socket.Port()] {
		if claims(s.all[other].Base()) {
			return true
		}
	}
	return slices.ContainsFunc(pending, func(c *Change[B]) bool { return !c.Deletes() && claims(c.Next.Base()) })
}

// moveClaims updates State.onPort for a balancer that is about to have these listeners.
func (s *State[B]) moveClaims(id string, listeners []provider.Listener) {
	if old, ok := s.all[id]; ok {
		for _, l := range old.Base().Spec.Listeners {
			if delete(s.onPort[l.Port], id); len(s.onPort[l.Port]) == 0 {
				delete(s.onPort, l.Port)
			}
		}
	}
	for _, l := range listeners {
		if s.onPort[l.Port] == nil {
			s.onPort[l.Port] = sets.New[string]()
		}
		s.onPort[l.Port].Insert(id)
	}
}

// OpenSockets returns the sockets that a balancer listens on: none if it is absent or parked.
func (s *State[B]) OpenSockets(id string) []Socket {
	if b, ok := s.all[id]; ok && b.Base().Parked == nil {
		return b.Base().Sockets()
	}
	return nil
}

// CanListen asks the kernel whether a balancer could listen on those of its sockets that are
// not open yet. It is for a data plane in another process, which cannot just try.
func (b *Balancer) CanListen(open []Socket) error {
	for _, socket := range b.Sockets() {
		overlapsOwn := slices.ContainsFunc(open, socket.Overlaps)
		// A UDP socket cannot be tried beside the balancer's own.
		if slices.Contains(open, socket) || overlapsOwn && socket.Protocol == v1alpha1.ProtocolUDP {
			continue
		}
		if err := tryBind(socket, overlapsOwn, b.Floats(socket.Addr())); err != nil {
			return ListenError(socket, err)
		}
	}
	return nil
}

// tryBind binds without listening, and so never takes anyone's connection. It sets SO_REUSEPORT
// only to get past the balancer's own listener. HAProxy always sets it, and so would
// silently share a port's traffic with any other program that does the same.
func tryBind(socket Socket, reusePort, floating bool) (err error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(socket.Port()), Addr: socket.Addr().As16()})
	if socket.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Port: int(socket.Port()), Addr: socket.Addr().As4()}
	}
	// No child process may inherit the socket.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	kind := unix.SOCK_STREAM
	if socket.Protocol == v1alpha1.ProtocolUDP {
		kind = unix.SOCK_DGRAM
	}
	fd, err := unix.Socket(family, kind, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unix.Close(fd)) }()

	// For UDP this option would mean sharing the port.
	if kind == unix.SOCK_STREAM {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if reusePort {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
	}
	if floating {
		err = errors.Join(err, AllowForeignAddress(fd))
	}
	if family == unix.AF_INET6 {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0))
	}
	if err != nil {
		return err
	}
	return unix.Bind(fd, address)
}

// ListenError explains the kernel's refusal of a socket in words that the binding's owner can act on.
func ListenError(socket Socket, err error) error {
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return provider.Conflict("%s is already in use on the balancer's host; choose another port, or stop what listens there", socket)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return provider.Conflict("%s is not an address of the balancer's host; add it to an interface, or set the ip_nonlocal_bind sysctl for a floating address", socket.Addr())
	case errors.Is(err, syscall.EACCES):
		return provider.NotAllowed("the balancer may not listen on %s; choose a port above 1023, or give it CAP_NET_BIND_SERVICE", socket)
	}
	return fmt.Errorf("listen on %s: %w", socket, err)
}
