package proxy

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// defaultFlowIdleTimeout ends a silent flow unless the spec has an idle timeout. UDP has no other end.
	defaultFlowIdleTimeout = time.Minute
	// answerGrace is how long answers are still relayed from a backend that a flow has left.
	answerGrace = 2 * time.Second
)

// datagrams are lent to a flow only while it has an answer to pass on, since most flows are idle.
var datagrams = sync.Pool{New: func() any { return new([maxDatagram]byte) }}

// flow is the datagrams between one address and port of a client and one server.
// It has a socket of its own, by which the server's answers find their way back.
type flow struct {
	listener *udpListener
	key      flowKey
	pool     *pool
	server   *server
	// lifetime ends when the server stops getting traffic. The client's next datagram then opens another flow.
	lifetime context.Context
	backend  *net.UDPConn
	raw      syscall.RawConn
	// admittedBy is the last spec whose source ranges were checked. Only the listener's goroutine uses it.
	admittedBy *provider.Spec

	// flowTable.mu guards the rest. queue is nil once the flow is closed.
	queue          *list.List
	place          *list.Element
	opened, active time.Time
	datagrams      int
}

func newFlow(l *udpListener, p *pool, key flowKey, r *request) (*flow, error) {
	backend, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(r.server.dialAddress))
	if err != nil {
		return nil, err
	}
	raw, _ := backend.SyscallConn() // It fails only for a nil connection.
	return &flow{listener: l, key: key, pool: p, server: r.server, lifetime: r.lifetime, backend: backend, raw: raw}, nil
}

// send passes a client's datagram on. It drops the datagram rather than wait for room, which would hold up every other flow.
func (f *flow) send(datagram []byte) {
	var sendErr error
	err := f.raw.Control(func(fd uintptr) { _, sendErr = syscall.Write(int(fd), datagram) })
	switch {
	case err != nil, errors.Is(sendErr, syscall.EAGAIN), errors.Is(sendErr, syscall.EMSGSIZE):
	case sendErr != nil:
		f.pool.avoid(f.server)
		f.close()
	default:
		f.server.totals.bytesSent.Add(uint64(len(datagram)))
	}
}

// relayAnswers passes the server's datagrams to the client until the flow ends, and then closes it.
func (f *flow) relayAnswers() error {
	spec := &f.pool.spec
	defer f.close()
	defer context.AfterFunc(f.lifetime, func() { time.AfterFunc(min(answerGrace, spec.Load().DrainTimeout()), f.close) })()

	var (
		buffer  *[maxDatagram]byte
		length  int
		readErr error
	)
	read := func(fd uintptr) (done bool) {
		buffer = datagrams.Get().(*[maxDatagram]byte)
		if length, readErr = syscall.Read(int(fd), buffer[:]); readErr != nil {
			datagrams.Put(buffer)
		}
		return !errors.Is(readErr, syscall.EAGAIN)
	}
	source, table := sendFrom(f.key.local), f.listener.table
	// Setting a deadline fails only on a closed socket, which the next read reports.
	_ = f.backend.SetReadDeadline(time.Now().Add(flowIdleTimeout(spec.Load())))
	for {
		switch err := f.raw.Read(read); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			deadline, expired := table.expireIfIdle(f, flowIdleTimeout(spec.Load()))
			if expired {
				return nil
			}
			_ = f.backend.SetReadDeadline(deadline)
		case err != nil:
			return nil
		case errors.Is(readErr, syscall.EMSGSIZE):
			// A router has reported the path's MTU, which the kernel follows from now on.
		case readErr != nil:
			// The server's port is closed, or it cannot be reached. The client's next try gets another.
			f.pool.avoid(f.server)
			return fmt.Errorf("send to %s/UDP: %w", f.server.dialAddress, readErr)
		default:
			table.touch(f)
			f.server.totals.bytesReceived.Add(uint64(length))
			// An answer that cannot be sent is lost, as any datagram may be.
			_, _, _ = f.listener.WriteMsgUDPAddrPort(buffer[:length], source, f.key.client)
			datagrams.Put(buffer)
		}
	}
}

func flowIdleTimeout(spec *provider.Spec) time.Duration {
	if spec.IdleTimeoutSeconds == nil {
		return defaultFlowIdleTimeout
	}
	return time.Duration(*spec.IdleTimeoutSeconds) * time.Second
}

// close may be called more than once, and from any goroutine.
func (f *flow) close() {
	f.listener.table.remove(f)
	_ = f.backend.Close()
}
