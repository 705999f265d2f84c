package hostlb

import (
	"net"
	"net/netip"
	"slices"
	"time"
)

// localLifetime is how long the list of addresses is cached, so that a large balancer does not make a system call for each backend.
const localLifetime = time.Second

// localAddresses returns a function that lists the addresses of this machine's interfaces. Only one goroutine may call it.
func localAddresses() func() []netip.Addr {
	var addresses []netip.Addr
	var readAt time.Time
	return func() []netip.Addr {
		if time.Since(readAt) < localLifetime {
			return addresses
		}
		readAt = time.Now()
		if found, err := net.InterfaceAddrs(); err == nil {
			addresses = nil
			for _, one := range found {
				if prefix, err := netip.ParsePrefix(one.String()); err == nil {
					addresses = append(addresses, prefix.Addr())
				}
			}
		}
		return addresses
	}
}

// loopsBack reports whether a connection to target would arrive at one of the balancer's
// own sockets. It would then be forwarded again and again, until the descriptors ran out.
func (h Host) loopsBack(own []Socket, target Socket) bool {
	return slices.ContainsFunc(own, func(s Socket) bool {
		return s.Overlaps(target) && (!s.Addr().IsUnspecified() || target.Addr().IsLoopback() || slices.Contains(h.local(), target.Addr()))
	})
}
