//go:build !linux

package heartbeat

import "net"

// hasUnacknowledged can tell only on Linux. Elsewhere it assumes the worst, since a needless dial
// costs less than a lost lease.
func hasUnacknowledged(net.Conn) bool { return true }
