package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// acceptRetryDelay keeps a lack of descriptors from becoming a busy loop.
const acceptRetryDelay = 50 * time.Millisecond

// balancer owns the listening sockets of one binding. The provider's lock guards desired and sockets.
type balancer struct {
	logger klog.Logger
	host   hostlb.Host
	slots  *semaphore.Weighted
	pool   *pool
	// complaints keeps a flood of connections from flooding the log.
	complaints rate.Sometimes
	goroutines sync.WaitGroup

	desired provider.Balancer
	sockets map[netip.AddrPort]*net.TCPListener
}

func newBalancer(logger klog.Logger, host hostlb.Host, slots *semaphore.Weighted) *balancer {
	return &balancer{
		logger:     logger,
		host:       host,
		slots:      slots,
		pool:       newPool(logger),
		complaints: rate.Sometimes{Interval: 10 * time.Second},
		sockets:    map[netip.AddrPort]*net.TCPListener{},
	}
}

// apply makes the balancer match, or fails and leaves it as it was.
func (b *balancer) apply(desired provider.Balancer) ([]v1alpha1.SkippedBackend, error) {
	var wanted []netip.AddrPort
	for _, address := range b.host.Addresses(desired.Spec) {
		for _, listener := range desired.Spec.Listeners {
			wanted = append(wanted, netip.AddrPortFrom(address, listener.Port))
		}
	}
	opened, err := b.open(wanted)
	if err != nil {
		return nil, err
	}
	for address := range b.sockets {
		if !slices.Contains(wanted, address) {
			b.closeSocket(address)
		}
	}
	b.desired = desired
	skipped := b.pool.update(b.host, desired)
	// Only now, so that the first connection finds its backends.
	b.serve(opened)
	return skipped, nil
}

// open listens on all the wanted addresses that have no socket yet, or on none.
func (b *balancer) open(wanted []netip.AddrPort) (map[netip.AddrPort]*net.TCPListener, error) {
	missing := slices.DeleteFunc(slices.Clone(wanted), func(address netip.AddrPort) bool { return b.sockets[address] != nil })

	// In a move between a wildcard and one address, our own socket is in the way.
	var displaced []netip.AddrPort
	for address := range b.sockets {
		inTheWay := slices.ContainsFunc(missing, func(other netip.AddrPort) bool { return hostlb.Overlap(address, other) })
		if inTheWay && !slices.Contains(wanted, address) {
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

func listen(addresses []netip.AddrPort) (map[netip.AddrPort]*net.TCPListener, error) {
	// relay turns keep-alives on for the connections that last.
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)

	opened := map[netip.AddrPort]*net.TCPListener{}
	for _, address := range addresses {
		network := "tcp"
		if address.Addr().Is4() {
			// Or else 0.0.0.0 would take in IPv6.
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

func (b *balancer) serve(sockets map[netip.AddrPort]*net.TCPListener) {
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

func (b *balancer) closeSocket(address netip.AddrPort) {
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
