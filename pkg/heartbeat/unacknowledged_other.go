//go:build !linux

package heartbeat

import "net"

// hasUnacknowledged can tell only on Linux.
func hasUnacknowledged(net.Conn) bool { return false }
