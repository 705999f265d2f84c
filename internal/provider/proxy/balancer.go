package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// acceptRetryDelay keeps a lack of file descriptors from causing a busy loop.
const acceptRetryDelay = 50 * time.Millisecond

// balancer owns the listening sockets of one binding. Only the engine's goroutine uses sockets.
type balancer struct {
	logger klog.Logger
	limit  *limit
	pool   *pool
	// complaints keeps a flood of connections from flooding the log.
	complaints rate.Sometimes
	goroutines sync.WaitGroup

	sockets map[hostlb.Socket]*net.TCPListener
}

func newBalancer(logger klog.Logger, limit *limit, verdictChanged func()) *balancer {
	return &balancer{
		logger:     logger,
		limit:      limit,
		pool:       &pool{logger: logger, verdictChanged: verdictChanged, servers: map[hostlb.ServerID]*server{}},
		complaints: rate.Sometimes{Interval: 10 * time.Second},
		sockets:    map[hostlb.Socket]*net.TCPListener{},
	}
}

// apply makes the balancer match, or fails and leaves it as it was.
func (b *balancer) apply(desired *hostlb.Balancer) error {
	wanted := desired.Sockets()
	missing := slices.DeleteFunc(slices.Clone(wanted), func(s hostlb.Socket) bool { return b.sockets[s] != nil })
	// In a move between a wildcard and a single address, the old socket must close before the new one can open.
	displaced := b.closeSockets(func(s hostlb.Socket) bool { return slices.ContainsFunc(missing, s.Overlaps) })
	opened, err := listen(missing, desired.Floats)
	if err != nil {
		restored, restoreErr := listen(displaced, func(netip.Addr) bool { return true })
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
func listen(addresses []hostlb.Socket, mayBeAbsent func(netip.Addr) bool) (map[hostlb.Socket]*net.TCPListener, error) {
	opened := map[hostlb.Socket]*net.TCPListener{}
	for _, address := range addresses {
		// relay turns keep-alives on for the connections that last.
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		if mayBeAbsent(address.Addr()) {
			config.Control = allowForeignAddress
		}
		network := "tcp"
		if address.Addr().Is4() {
			// With "tcp", 0.0.0.0 would accept IPv6 too.
			network = "tcp4"
		}
		socket, err := config.Listen(context.Background(), network, address.String())
		if err != nil {
			for _, socket := range opened {
				_ = socket.Close()
			}
			return nil, hostlb.ListenError(address, err)
		}
		opened[address] = socket.(*net.TCPListener)
	}
	return opened, nil
}

func allowForeignAddress(_, _ string, conn syscall.RawConn) (optionErr error) {
	err := conn.Control(func(fd uintptr) { optionErr = hostlb.AllowForeignAddress(int(fd)) })
	return errors.Join(err, optionErr)
}

func (b *balancer) serve(sockets map[hostlb.Socket]*net.TCPListener) {
	for address, socket := range sockets {
		b.sockets[address] = socket
		b.goroutines.Go(func() { b.accept(socket, address.Port()) })
	}
}

func (b *balancer) accept(socket *net.TCPListener, port uint16) {
	for {
		client, err := socket.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			b.complain(err)
			time.Sleep(acceptRetryDelay)
		case !b.limit.acquire():
			b.complain(b.limit.err())
			_ = client.Close()
		default:
			b.goroutines.Go(func() {
				defer b.limit.release()
				if err := b.pool.forward(client, port); err != nil {
					b.complain(err)
				}
			})
		}
	}
}

func (b *balancer) complain(err error) {
	b.complaints.Do(func() { b.logger.Error(err, "Could not forward a connection") })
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
