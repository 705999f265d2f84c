package heartbeat

import (
	"crypto/tls"
	"net"
	"reflect"
	"syscall"

	"golang.org/x/sys/unix"
)

// hasUnacknowledged says whether conn has sent bytes that the other machine has not acknowledged. The
// kernel of a frozen or busy server still acknowledges them. It returns true if it cannot tell, since
// a needless dial costs less than a lost lease.
func hasUnacknowledged(conn net.Conn) bool {
	socket := socketOf(conn)
	if socket == nil {
		return true
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return true
	}
	var queued int
	var ioctlErr error
	err = raw.Control(func(fd uintptr) { queued, ioctlErr = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	return err != nil || ioctlErr != nil || queued != 0
}

// socketOf returns the socket under conn, or nil.
func socketOf(conn net.Conn) syscall.Conn {
	switch conn := conn.(type) {
	case syscall.Conn:
		return conn
	case *tls.Conn:
		return socketOf(conn.NetConn())
	}
	// With a certificate from a file or a plug-in, client-go embeds the connection in a type that it
	// does not export.
	if wrapper := reflect.Indirect(reflect.ValueOf(conn)); wrapper.Kind() == reflect.Struct {
		if field := wrapper.FieldByName("Conn"); field.IsValid() && field.CanInterface() {
			if inner, ok := field.Interface().(net.Conn); ok {
				return socketOf(inner)
			}
		}
	}
	return nil
}
