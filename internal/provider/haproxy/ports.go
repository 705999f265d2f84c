package haproxy

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// claims holds the sockets that balancers have, by port.
type claims map[uint16][]claim

type claim struct {
	socket netip.AddrPort
	owner  string
}

func claimsOf(all balancers) claims {
	c := claims{}
	for _, b := range all {
		c.add(b)
	}
	return c
}

func (c claims) add(b *balancer) {
	for _, socket := range b.sockets() {
		c[socket.Port()] = append(c[socket.Port()], claim{socket: socket, owner: b.ID})
	}
}

// conflict refuses a balancer that wants another's socket. It does not name the
// other, which may belong to a different tenant.
func (c claims) conflict(b *balancer) error {
	for _, socket := range b.sockets() {
		for _, other := range c[socket.Port()] {
			if other.owner != b.ID && hostlb.Overlap(socket, other.socket) {
				return provider.Conflict("%s is already in use by another binding; choose another port or address", socket)
			}
		}
	}
	return nil
}

// canListen tries the sockets that a balancer needs besides those it holds. HAProxy's
// own check does not, and a reload that cannot bind pauses all listeners for two seconds.
func canListen(b *balancer, held []netip.AddrPort) error {
	for _, socket := range b.sockets() {
		if slices.Contains(held, socket) {
			continue
		}
		shared := slices.ContainsFunc(held, func(h netip.AddrPort) bool { return hostlb.Overlap(h, socket) })
		if err := tryBind(socket, shared); err != nil {
			return hostlb.ListenError(socket, err)
		}
	}
	return nil
}

// tryBind binds without listening, and so never takes anyone's connection. Only if
// shared does it allow for an overlapping listener, as HAProxy always does: HAProxy
// would quietly split a port's traffic with any other program that allows the same.
func tryBind(socket netip.AddrPort, shared bool) (err error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(socket.Port()), Addr: socket.Addr().As16()})
	if socket.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Port: int(socket.Port()), Addr: socket.Addr().As4()}
	}
	// No child may inherit the socket.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Socket(family, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unix.Close(fd)) }()

	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if shared {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
	}
	if family == unix.AF_INET6 {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0))
	}
	if err != nil {
		return err
	}
	return unix.Bind(fd, address)
}
