package balancer

// This file finds a joined host's own address.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"time"
)

// routeTimeout allows for looking up one server's name.
const routeTimeout = 5 * time.Second

// nextAddress returns the address that the host should have. current is the one that it has had, if any,
// and local are the machine's own with their subnets. It keeps an address for as long as the machine has
// it, and follows only within a subnet: while a private network is down, the route may fall back to
// a public address, where the balancers must not appear.
func nextAddress(current netip.Addr, local []netip.Prefix, source func() (netip.Addr, error)) (netip.Addr, error) {
	if slices.ContainsFunc(local, func(p netip.Prefix) bool { return p.Addr() == current }) {
		return current, nil
	}
	next, err := source()
	switch {
	case err != nil:
		return netip.Addr{}, err
	case next.IsLinkLocalUnicast():
		return netip.Addr{}, fmt.Errorf("the route to the server has only the link-local address %s", next)
	case current.IsValid() && next != current && !slices.ContainsFunc(local, func(p netip.Prefix) bool { return p.Addr() == next && p.Contains(current) }):
		return netip.Addr{}, fmt.Errorf("the machine has lost its address %s, and reaches the server from %s, on another network; "+
			"to move the host there, remove host.json from the state directory and restart peer-balancer", current, next)
	}
	return next, nil
}

// localAddresses is empty if they cannot be listed. The route to the server then decides alone.
func localAddresses() (local []netip.Prefix) {
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			local = append(local, prefix)
		}
	}
	return local
}

// sourceAddress returns the address from which this machine reaches the first server that it has a route to.
func sourceAddress(ctx context.Context, servers []*url.URL) (netip.Addr, error) {
	var errs []error
	for _, server := range servers {
		// Connecting a UDP socket picks the route and sends nothing.
		conn, err := (&net.Dialer{Timeout: routeTimeout}).DialContext(ctx, "udp", net.JoinHostPort(server.Hostname(), "443"))
		if err == nil {
			defer conn.Close()
			return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone(""), nil
		}
		errs = append(errs, err)
	}
	return netip.Addr{}, fmt.Errorf("finding the route to the server: %w", errors.Join(errs...))
}
