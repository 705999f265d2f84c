package heartbeat

import (
	"crypto/tls"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// hasUnacknowledged says whether conn has sent bytes that the other machine has not acknowledged. The
// kernel of a frozen or busy server still acknowledges them. It returns false if it cannot tell.
func hasUnacknowledged(conn net.Conn) bool {
	if secure, ok := conn.(*tls.Conn); ok {
		return hasUnacknowledged(secure.NetConn())
	}
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return false
	}
	queued := 0
	_ = raw.Control(func(fd uintptr) { queued, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	return queued != 0
}
