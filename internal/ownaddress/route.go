package ownaddress

import (
	"context"
	"net"
	"net/netip"
)

// Route returns the address from which this machine reaches a host, and the host's.
func Route(ctx context.Context, host string) (source, destination netip.Addr, err error) {
	// Connecting a UDP socket picks the route and sends nothing.
	conn, err := (&net.Dialer{}).DialContext(ctx, "udp", net.JoinHostPort(host, "443"))
	if err != nil {
		return source, destination, err
	}
	defer conn.Close()
	ip := func(address net.Addr) netip.Addr {
		return address.(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone("")
	}
	return ip(conn.LocalAddr()), ip(conn.RemoteAddr()), nil
}
