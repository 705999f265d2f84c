package proxy

// This file receives clients' datagrams, and sends each on through its flow.

import (
	"container/list"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const (
	// maxDatagram is more than UDP can carry, so nothing is cut short.
	maxDatagram = 1 << 16
	// receiveBuffer takes a burst while new flows are opened. Linux grants no more than net.core.rmem_max.
	receiveBuffer = 4 << 20
)

// udpTransport relays datagrams.
type udpTransport struct{ table *flowTable }

// trouble is never any. At its limit the table evicts a flow, and turns nobody away.
func (udpTransport) trouble(time.Time) hostlb.Trouble { return hostlb.Trouble{} }

func (t udpTransport) listen(config net.ListenConfig, socket hostlb.Socket) (listener, error) {
	opened, err := config.ListenPacket(context.Background(), networkOf(socket), socket.AddrPort.String())
	if err != nil {
		return nil, err
	}
	l := &udpListener{UDPConn: opened.(*net.UDPConn), table: t.table, flows: map[flowKey]*flow{}}
	if err = l.SetReadBuffer(receiveBuffer); err == nil && socket.Addr().IsUnspecified() {
		l.destinations, err = reportDestinations(l.UDPConn, socket.Addr())
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// udpListener is one UDP socket of a balancer, with the flows of its clients.
type udpListener struct {
	*net.UDPConn
	table *flowTable
	// destinations is nil unless the socket has a wildcard address.
	destinations *destinations

	// table.mu guards the rest. flows has the newest flow of each key.
	flows map[flowKey]*flow
	// Each open flow is in one of these, with the one that has been idle longest first.
	brief, lasting list.List
}

func (l *udpListener) serve(b *balancer, port uint16) {
	l.table.addListener(l)
	defer l.table.removeListener(l)
	datagram, control := make([]byte, maxDatagram), l.destinations.newBuffer()
	for {
		n, controlLength, _, client, err := l.ReadMsgUDPAddrPort(datagram, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			b.complain(err)
			time.Sleep(receiveRetryDelay)
			continue
		}
		key := flowKey{client: client, local: l.destinations.read(control[:controlLength])}
		if f, err := l.flowOf(b, port, key); err != nil {
			b.complain(err)
		} else if f != nil {
			f.send(datagram[:n])
		}
	}
}

// flowOf returns the flow for a client's datagram, which may be a new one. It returns nil for a client that is not admitted.
func (l *udpListener) flowOf(b *balancer, port uint16, key flowKey) (*flow, error) {
	spec, f := b.pool.spec.Load(), l.table.use(l, key)
	if f != nil && f.admittedBy == spec {
		return f, nil
	}
	// A flow need never end, so it is judged again after each change.
	if !admitsSource(spec, sourceOf(key.client)) {
		if f != nil {
			f.close()
		}
		return nil, nil
	}
	if f == nil {
		var err error
		if f, err = l.openFlow(b, port, key); err != nil {
			return nil, err
		}
	}
	f.admittedBy = spec
	return f, nil
}

func (l *udpListener) openFlow(b *balancer, port uint16, key flowKey) (*flow, error) {
	r := newRequest(port, key.client)
	if !b.pool.acquireForFlow(r) {
		return nil, errNoBackend
	}
	r.server.totals.connections.Add(1)
	f, err := newFlow(l, b.pool, key, r)
	if err != nil {
		r.server.totals.errors.Add(1)
		b.pool.release(r.server)
		return nil, err
	}
	l.table.add(f)
	b.goroutines.Go(func() {
		defer b.pool.release(f.server)
		if err := f.relayAnswers(); err != nil {
			b.complain(err)
		}
	})
	return f, nil
}

// flowKey tells a listener's flows apart.
type flowKey struct {
	client netip.AddrPort
	// local is the address that the client sent to. It is set only on a wildcard socket.
	local netip.Addr
}
