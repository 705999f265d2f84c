package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"time"

	"github.com/pires/go-proxyproto"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// dialTimeout leaves room for one lost SYN.
	dialTimeout = 2 * time.Second
	// maxAttempts is how many backends one connection tries.
	maxAttempts = 8
)

// tcpTransport relays connections.
type tcpTransport struct{ *limit }

func (t tcpTransport) listen(config net.ListenConfig, socket hostlb.Socket) (listener, error) {
	// relay turns keep-alives on for the connections that last.
	config.KeepAlive = -1
	config.SetMultipathTCP(false)
	opened, err := config.Listen(context.Background(), networkOf(socket), socket.AddrPort.String())
	if err != nil {
		return nil, err
	}
	return tcpListener{opened.(*net.TCPListener), t.limit}, nil
}

type tcpListener struct {
	*net.TCPListener
	limit *limit
}

func (l tcpListener) serve(b *balancer, port uint16) {
	for {
		client, err := l.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			b.complain(err)
			time.Sleep(receiveRetryDelay)
		case !l.limit.acquire():
			b.complain(l.limit.err())
			_ = client.Close()
		default:
			b.goroutines.Go(func() {
				defer l.limit.release()
				growStack()
				if err := b.pool.forward(client, port); err != nil {
					b.complain(err)
				}
			})
		}
	}
}

// growStack gives a new goroutine the stack that a dial needs, while there is little to copy.
// Growing it in the midst of the dial costs a short connection a twentieth of its CPU time.
//
//go:noinline
func growStack() {
	var frame [4 << 10]byte
	runtime.KeepAlive(&frame)
}

// forward carries a client's connection to a backend, and closes it.
func (p *pool) forward(client *net.TCPConn, port uint16) error {
	defer client.Close()

	remote, ok := client.RemoteAddr().(*net.TCPAddr)
	if !ok {
		return nil
	}
	r := newRequest(port, remote.AddrPort())
	if !admitsSource(p.spec.Load(), r.source) {
		return nil
	}

	var dialErr error
	for len(r.tried) < maxAttempts {
		if err := p.acquire(r); err != nil && dialErr == nil {
			return err
		} else if err != nil {
			break
		}
		// The spec may have changed during a wait.
		s, spec := r.server, p.spec.Load()
		s.totals.connections.Add(1)
		var backend *net.TCPConn
		if backend, dialErr = dial(r.lifetime, spec, s.dialAddress, client); dialErr == nil {
			relay(r.lifetime, client, backend, &s.totals, time.Duration(ptr.Deref(spec.IdleTimeoutSeconds, 0))*time.Second)
			p.release(s)
			return nil
		}
		s.totals.errors.Add(1)
		// Nothing of the client's has been read yet, so another backend can take it.
		p.release(s)
		r.tried = append(r.tried, s)
	}
	return fmt.Errorf("tried %d backends: %w", len(r.tried), dialErr)
}

func dial(ctx context.Context, spec *provider.Spec, target netip.AddrPort, client *net.TCPConn) (*net.TCPConn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, KeepAlive: -1}
	// Not DialTCP, which binds first: that is slow, and lets no two backends share a local port.
	backend, err := dialer.DialContext(ctx, "tcp", target.String())
	if err != nil {
		return nil, err
	}
	if ptr.Deref(spec.ProxyProtocol, false) {
		if _, err := proxyproto.HeaderProxyFromAddrs(2, client.RemoteAddr(), client.LocalAddr()).WriteTo(backend); err != nil {
			_ = backend.Close()
			return nil, err
		}
	}
	return backend.(*net.TCPConn), nil
}
