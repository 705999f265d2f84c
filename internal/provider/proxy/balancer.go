package proxy

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// acceptRetryDelay keeps a lack of file descriptors from causing a busy loop.
const acceptRetryDelay = 50 * time.Millisecond

// balancer owns the listening sockets of one binding. Only the engine's goroutine uses sockets.
type balancer struct {
	logger klog.Logger
	slots  *semaphore.Weighted
	pool   *pool
	// complaints keeps a flood of connections from flooding the log.
	complaints rate.Sometimes
	goroutines sync.WaitGroup

	sockets map[hostlb.Socket]*net.TCPListener
}

func newBalancer(logger klog.Logger, slots *semaphore.Weighted) *balancer {
	return &balancer{
		logger:     logger,
		slots:      slots,
		pool:       &pool{logger: logger, servers: map[hostlb.ServerID]*server{}},
		complaints: rate.Sometimes{Interval: 10 * time.Second},
		sockets:    map[hostlb.Socket]*net.TCPListener{},
	}
}

// apply makes the balancer match, or fails and leaves it as it was.
func (b *balancer) apply(desired *hostlb.Balancer) error {
	wanted := desired.Sockets()
	opened, err := b.open(wanted)
	if err != nil {
		return err
	}
	for address := range b.sockets {
		if !slices.Contains(wanted, address) {
			b.closeSocket(address)
		}
	}
	b.pool.update(desired)
	// Accept only after the update, so that the first connection finds its backends.
	b.serve(opened)
	return nil
}

// open listens on all the wanted addresses that have no socket yet, or on none.
func (b *balancer) open(wanted []hostlb.Socket) (map[hostlb.Socket]*net.TCPListener, error) {
	missing := slices.DeleteFunc(slices.Clone(wanted), func(address hostlb.Socket) bool { return b.sockets[address] != nil })

	// In a move between a wildcard and a single address, the balancer's old socket must close before the new one can open.
	var displaced []hostlb.Socket
	for address := range b.sockets {
		if slices.ContainsFunc(missing, address.Overlaps) && !slices.Contains(wanted, address) {
			b.closeSocket(address)
			displaced = append(displaced, address)
		}
	}
	opened, err := listen(missing)
	if err != nil {
		restored, restoreErr := listen(displaced)
		b.serve(restored)
		return nil, errors.Join(err, restoreErr)
	}
	return opened, nil
}

func listen(addresses []hostlb.Socket) (map[hostlb.Socket]*net.TCPListener, error) {
	// relay turns keep-alives on for the connections that last.
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)

	opened := map[hostlb.Socket]*net.TCPListener{}
	for _, address := range addresses {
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
		case !b.slots.TryAcquire(1):
			b.complain(errors.New("too many connections; raise the limit on open files"))
			_ = client.Close()
		default:
			b.goroutines.Go(func() {
				defer b.slots.Release(1)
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

func (b *balancer) closeSocket(address hostlb.Socket) {
	_ = b.sockets[address].Close()
	delete(b.sockets, address)
}

// close returns once the balancer's sockets are closed and its goroutines have ended.
func (b *balancer) close() {
	for address := range b.sockets {
		b.closeSocket(address)
	}
	b.pool.close()
	b.goroutines.Wait()
}
