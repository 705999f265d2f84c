package hostlb

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// localLifetime spares a large balancer a system call for each backend.
const localLifetime = time.Second

// localAddresses returns a function that lists the addresses of this host's interfaces.
func localAddresses() func() []netip.Addr {
	var (
		mu        sync.Mutex
		addresses []netip.Addr
		readAt    time.Time
	)
	return func() []netip.Addr {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) < localLifetime {
			return addresses
		}
		readAt = time.Now()
		found, err := net.InterfaceAddrs()
		if err != nil {
			return addresses
		}
		addresses = nil
		for _, one := range found {
			if prefix, err := netip.ParsePrefix(one.String()); err == nil {
				addresses = append(addresses, prefix.Addr())
			}
		}
		return addresses
	}
}

// catches reports whether a connection to target would arrive at the listener.
func (h Host) catches(listener, target netip.AddrPort) bool {
	if !Overlap(listener, target) {
		return false
	}
	return !listener.Addr().IsUnspecified() || target.Addr().IsLoopback() || slices.Contains(h.local(), target.Addr())
}
