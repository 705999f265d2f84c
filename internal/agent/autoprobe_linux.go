package agent

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// autoProbe implements --probe=auto, the default. MariaDB and MySQL block a client address after a
// number of connections that do not log in, unless it is loopback. So this probe never lets a
// service see a connection from any other address:
//
//   - It connects from loopback to the peer's address, and runs the freezeDetector.
//   - If loopback does not reach the service, as behind NAT, it only tests that something listens,
//     with a TCP handshake that it does not finish.
//   - It does the same once the service has sent a MySQL greeting. That server logs every
//     connection that does not log in, and behind a proxy it would not see loopback as the client.
type autoProbe struct {
	freeze freezeDetector
	mysql  atomic.Bool
	// notFromLoopback counts the consecutive checks that had to connect from another address.
	notFromLoopback atomic.Int64
}

func (c *autoProbe) dial(ctx context.Context, address netip.AddrPort) (*net.TCPConn, error) {
	if isLocal(address.Addr()) {
		loopback := netip.IPv6Loopback()
		if address.Addr().Is4() {
			loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback, 0))}
		// NAT drops packets from loopback silently, so leave time for the second attempt.
		if deadline, ok := ctx.Deadline(); ok {
			dialer.Timeout = time.Until(deadline) / 2
		}
		if conn, err := c.dialWith(ctx, dialer, address); err == nil {
			return conn, nil
		}
	}
	return c.dialWith(ctx, net.Dialer{}, address)
}

// dialWith finishes the TCP handshake only if the connection comes from loopback and the service is
// not known to be MySQL.
func (c *autoProbe) dialWith(ctx context.Context, dialer net.Dialer, address netip.AddrPort) (*net.TCPConn, error) {
	dialer.KeepAlive = -1
	if dialer.LocalAddr == nil && !address.Addr().IsLoopback() || c.mysql.Load() {
		dialer.Control = leaveHandshakeUnfinished
	}
	conn, err := dialer.DialContext(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// leaveHandshakeUnfinished makes the kernel delay the handshake's final ACK for 200ms, and reset
// the connection when it is closed. If it is closed within that time, the service's accept never
// returns it.
func leaveHandshakeUnfinished(_, _ string, socket syscall.RawConn) error {
	var optionErr error
	err := socket.Control(func(fd uintptr) {
		optionErr = errors.Join(
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0),
			unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		)
	})
	return errors.Join(err, optionErr)
}

func (c *autoProbe) exchange(ctx context.Context, conn *net.TCPConn) error {
	if c.mysql.Load() {
		return nil
	}
	logger := klog.FromContext(ctx)
	if !conn.LocalAddr().(*net.TCPAddr).IP.IsLoopback() {
		_ = conn.Close() // Close before the delayed ACK is sent: logging may block.
		// Log at the second time, because the first may only mean that the service started between
		// the two dials.
		if c.notFromLoopback.Add(1) == 2 {
			logger.Info("The service did not answer a connection from loopback; while that lasts, the check tells only whether it listens. Choose a --probe to find a frozen service")
		}
		return nil
	}
	c.notFromLoopback.Store(0)
	greeting, err := c.freeze.halfClose(ctx, conn)
	if isMySQLGreeting(greeting) {
		c.mysql.Store(true)
		logger.Info("The service is MariaDB or MySQL; from now on the check tells only whether it listens")
	}
	return err
}

// isMySQLGreeting recognises the server's first packet: three bytes of length, the
// sequence number 0, and then the protocol's version or the mark of an error.
func isMySQLGreeting(data []byte) bool {
	const protocolVersion, errorMark = 10, 0xff
	return len(data) > 4 && data[2] == 0 && data[3] == 0 && int(data[0])|int(data[1])<<8 >= len(data)-4 &&
		(data[4] == protocolVersion || data[4] == errorMark)
}

// isLocal tells whether the address is on this machine.
func isLocal(address netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(address, 0)))
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
