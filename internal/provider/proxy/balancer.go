package proxy

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// receiveRetryDelay keeps a lack of file descriptors or memory from causing a busy loop.
const receiveRetryDelay = 50 * time.Millisecond

// transport is what differs between TCP and UDP. All balancers of a driver share one.
type transport interface {
	// listen opens a socket, which takes no traffic before it is served.
	listen(config net.ListenConfig, socket hostlb.Socket) (listener, error)
	// trouble is asked at each tick.
	trouble(now time.Time) hostlb.Trouble
}

// listener is an open socket of a balancer.
type listener interface {
	// serve carries the socket's traffic to the balancer's servers. It returns after Close.
	serve(b *balancer, port uint16)
	Close() error
}

// balancer owns the listening sockets of one binding. Only the engine's goroutine uses sockets.
type balancer struct {
	logger    klog.Logger
	transport transport
	pool      *pool
	// complaints keeps a flood of clients from flooding the log.
	complaints rate.Sometimes
	goroutines sync.WaitGroup

	sockets map[hostlb.Socket]listener
}

func newBalancer(logger klog.Logger, transport transport, verdictChanged func()) *balancer {
	return &balancer{
		logger:     logger,
		transport:  transport,
		pool:       &pool{logger: logger, verdictChanged: verdictChanged, servers: map[hostlb.ServerID]*server{}},
		complaints: rate.Sometimes{Interval: 10 * time.Second},
		sockets:    map[hostlb.Socket]listener{},
	}
}

// apply makes the balancer match, or fails and leaves it as it was.
func (b *balancer) apply(desired *hostlb.Balancer) error {
	wanted := desired.Sockets()
	missing := slices.DeleteFunc(slices.Clone(wanted), func(s hostlb.Socket) bool { return b.sockets[s] != nil })
	// In a move between a wildcard and a single address, the old socket must close before the new one can open.
	displaced := b.closeSockets(func(s hostlb.Socket) bool { return slices.ContainsFunc(missing, s.Overlaps) })
	opened, err := b.listen(missing, desired.Floats)
	if err != nil {
		restored, restoreErr := b.listen(displaced, func(netip.Addr) bool { return true })
		b.serve(restored)
		return errors.Join(err, restoreErr)
	}
	b.closeSockets(func(s hostlb.Socket) bool { return !slices.Contains(wanted, s) })
	if b.pool.update(desired) {
		b.pool.verdictChanged()
	}
	// Accept only after the update, so that the first connection finds its backends.
	b.serve(opened)
	return nil
}

// listen opens all the sockets, or none. mayBeAbsent tells which addresses the machine need not have.
func (b *balancer) listen(addresses []hostlb.Socket, mayBeAbsent func(netip.Addr) bool) (map[hostlb.Socket]listener, error) {
	opened := map[hostlb.Socket]listener{}
	for _, address := range addresses {
		var config net.ListenConfig
		if mayBeAbsent(address.Addr()) {
			config.Control = allowForeignAddress
		}
		socket, err := b.transport.listen(config, address)
		if err != nil {
			for _, socket := range opened {
				_ = socket.Close()
			}
			return nil, hostlb.ListenError(address, err)
		}
		opened[address] = socket
	}
	return opened, nil
}

// networkOf returns the network to listen on. Under plain "tcp" or "udp", 0.0.0.0 would take IPv6 too.
func networkOf(socket hostlb.Socket) string {
	network := strings.ToLower(string(socket.Protocol))
	if socket.Addr().Is4() {
		return network + "4"
	}
	return network
}

func allowForeignAddress(_, _ string, conn syscall.RawConn) (optionErr error) {
	err := conn.Control(func(fd uintptr) { optionErr = hostlb.AllowForeignAddress(int(fd)) })
	return errors.Join(err, optionErr)
}

func (b *balancer) serve(sockets map[hostlb.Socket]listener) {
	for address, socket := range sockets {
		b.sockets[address] = socket
		b.goroutines.Go(func() { socket.serve(b, address.Port()) })
	}
}

func (b *balancer) complain(err error) {
	b.complaints.Do(func() { b.logger.Error(err, "Could not forward a client's traffic") })
}

// closeSockets closes the sockets that match, and returns them.
func (b *balancer) closeSockets(match func(hostlb.Socket) bool) (closed []hostlb.Socket) {
	for socket, listener := range b.sockets {
		if match(socket) {
			_ = listener.Close()
			delete(b.sockets, socket)
			closed = append(closed, socket)
		}
	}
	return closed
}

// close returns once the balancer's sockets are closed and its goroutines have ended.
func (b *balancer) close() {
	b.closeSockets(func(hostlb.Socket) bool { return true })
	b.pool.close()
	b.goroutines.Wait()
}
