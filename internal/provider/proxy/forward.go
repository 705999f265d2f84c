package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/pires/go-proxyproto"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// dialTimeout leaves room for one lost SYN.
	dialTimeout = 2 * time.Second
	// maxAttempts is how many backends one connection tries.
	maxAttempts = 8
)

// forward carries a client's connection to a backend, and closes it.
func (p *pool) forward(client *net.TCPConn, port uint16) error {
	defer client.Close()

	spec := p.spec.Load()
	remote, ok := client.RemoteAddr().(*net.TCPAddr)
	if !ok {
		return nil
	}
	source := remote.AddrPort().Addr().Unmap().WithZone("")
	if len(spec.SourceRanges) > 0 && !slices.ContainsFunc(spec.SourceRanges, func(r netip.Prefix) bool { return r.Contains(source) }) {
		return nil
	}

	var (
		tried []*server
		err   error
	)
	for len(tried) < maxAttempts {
		ctx, s := p.acquire(port, source, tried)
		if s == nil {
			break
		}
		s.totals.connections.Add(1)
		var backend *net.TCPConn
		if backend, err = dial(ctx, spec, s.dialAddress, client); err == nil {
			relay(ctx, client, backend, &s.totals, time.Duration(ptr.Deref(spec.IdleTimeoutSeconds, 0))*time.Second)
			p.release(s)
			return nil
		}
		s.totals.errors.Add(1)
		// Nothing of the client's has been read yet, so another backend can take it.
		p.release(s)
		tried = append(tried, s)
	}
	if err == nil {
		return errors.New("no backend is ready")
	}
	return fmt.Errorf("tried %d backends: %w", len(tried), err)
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
