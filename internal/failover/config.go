package failover

import (
	"context"
	"crypto/tls"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync/atomic"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

// HandshakeTimeout is how long a client waits for a TLS handshake. After a restart, a server may
// queue the handshakes of a large fleet for a minute.
const HandshakeTimeout = 90 * time.Second

// loadedConfig is what was built from one version of the configuration.
type loadedConfig struct {
	servers   []*url.URL
	order     []int // for each server's number, its index in servers
	transport http.RoundTripper
}

// server takes any number, since the caller may have chosen it before the list became shorter.
func (c *loadedConfig) server(number int) *url.URL { return c.servers[c.order[number%len(c.order)]] }

// ConfigForTLS is for what a rest.Config cannot say, such as another way to verify the server.
func ConfigForTLS(config *tls.Config) *rest.Config {
	return &rest.Config{Transport: &http.Transport{
		Proxy:           utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment),
		DialContext:     abandonable(nil),
		TLSClientConfig: config,
		IdleConnTimeout: 90 * time.Second,
	}}
}

func load(config *rest.Config, hosts []string) (*loadedConfig, error) {
	if len(hosts) == 0 {
		hosts = []string{config.Host}
	}
	loaded := &loadedConfig{order: rand.Perm(len(hosts))}
	for _, host := range hosts {
		server, _, err := rest.DefaultServerUrlFor(&rest.Config{Host: host, TLSClientConfig: config.TLSClientConfig})
		if err != nil {
			return nil, err
		}
		loaded.servers = append(loaded.servers, server)
	}

	config = rest.CopyConfig(config)
	// HTTP/2 would keep using a dead connection after a request on it has timed out.
	config.NextProtos = []string{"http/1.1"}
	config.UserAgent = "peer-agent/" + version.String()
	// With a Dial of its own, client-go gives this configuration an http.Transport of its own.
	config.Dial = abandonable(config.Dial)
	config.WrapTransport = transport.Wrappers(func(base http.RoundTripper) http.RoundTripper {
		setHandshakeTimeout(base)
		return onePool{base}
	}, config.WrapTransport)
	httpproxy.NameInErrors(config)
	var err error
	loaded.transport, err = rest.TransportFor(config)
	return loaded, err
}

func setHandshakeTimeout(next http.RoundTripper) {
	switch next := next.(type) {
	case *http.Transport:
		next.TLSHandshakeTimeout = HandshakeTimeout
	case utilnet.RoundTripperWrapper:
		setHandshakeTimeout(next.WrappedRoundTripper())
	}
}

// onePool lets a stream take over the connection of earlier requests, which saves a handshake.
// net/http keeps WebSocket requests in a pool of their own, in case the other connections are HTTP/2.
// It looks only for the header's canonical spelling, while servers accept any.
type onePool struct{ next http.RoundTripper }

func (p onePool) RoundTrip(request *http.Request) (*http.Response, error) {
	if upgrade, found := request.Header["Upgrade"]; found {
		request = request.Clone(request.Context())
		request.Header.Del("Upgrade")
		request.Header["upgrade"] = upgrade // not canonical on purpose
	}
	return p.next.RoundTrip(request)
}

// WrappedRoundTripper lets client-go reach the connections underneath.
func (p onePool) WrappedRoundTripper() http.RoundTripper { return p.next }

type (
	dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)
	dialKey  struct{}
)

// traceDial returns the context for one request. abandon ends the request's dial and handshake,
// unless it has got a connection. net/http would let them go on, so that a server with a queue of
// handshakes would do one for every request that has given up.
func traceDial(ctx context.Context, connected func()) (_ context.Context, abandon func()) {
	wanted, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var gotConn atomic.Bool
	ctx = httptrace.WithClientTrace(context.WithValue(ctx, dialKey{}, wanted), &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) {
			gotConn.Store(true)
			connected()
		},
	})
	return ctx, func() {
		if !gotConn.Load() {
			cancel()
		}
	}
}

// abandonable makes dial obey traceDial. A nil dial is the default one.
func abandonable(dial dialFunc) dialFunc {
	if dial == nil {
		dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		if wanted, ok := ctx.Value(dialKey{}).(context.Context); ok {
			ctx = wanted
		}
		conn, err := dial(ctx, network, address)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
		return conn, err
	}
}
