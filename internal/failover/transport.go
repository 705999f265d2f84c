// Package failover is the agent's transport: an http.RoundTripper over the replicas of one server,
// and a small PeerEndpoint client on top of it.
package failover

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
)

// ErrCertificateRefused is the cause with which a context ends when no server will accept the
// Transport's certificate again. Its users then skip their last requests, such as a lease's release.
var ErrCertificateRefused = errors.New("the certificate is refused for good")

// Transport sends each request to the current server, and turns to the next after a failure. It
// shares no connection with another Transport.
//
// It numbers its servers in a random order. So a fleet starts out spread over them, and the clients
// of one that fails spread over the rest.
type Transport struct {
	// Reload, if set before the first request, is called after a failure. It returns the
	// configuration to use from then on, or nil if that has not changed.
	Reload func() (*rest.Config, error)
	// ServersAnnounced, if set before the first request, is given the URLs in the answers to heartbeats.
	// It must not block.
	ServersAnnounced func(urls []string)

	mu         sync.Mutex
	hosts      []string
	loaded     *loadedConfig
	current    int
	generation int
}

// New returns a Transport with the credentials of config. With no servers, it uses config.Host.
func New(config *rest.Config, servers []string) (*Transport, error) {
	loaded, err := load(config, servers)
	if err != nil {
		return nil, err
	}
	return &Transport{hosts: servers, loaded: loaded}, nil
}

// Replace changes the credentials and the servers for later requests. Those under way go on. The
// current server stays so if it is still listed, but any server may get another number.
func (t *Transport) Replace(config *rest.Config, servers []string) error {
	loaded, err := load(config, servers)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	current := t.loaded.server(t.current).String()
	t.current = max(0, slices.IndexFunc(loaded.order, func(i int) bool { return loaded.servers[i].String() == current }))
	utilnet.CloseIdleConnectionsFor(t.loaded.transport)
	t.hosts, t.loaded = servers, loaded
	t.generation++
	return nil
}

// Generation counts the calls of Replace. When it rises, a caller with a stream should open a new one.
func (t *Transport) Generation() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.generation
}

func (t *Transport) config() *loadedConfig {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.loaded
}

// URLs returns the servers in the order in which they were given. The caller must not change them.
func (t *Transport) URLs() []*url.URL { return t.config().servers }

// Current returns the number of the server that gets the next request.
func (t *Transport) Current() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.current
}

// SetCurrent chooses the server that gets the next request.
func (t *Transport) SetCurrent(server int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.current = server % len(t.loaded.servers)
}

type serverKey struct{}

// WithServer makes a Transport send a request to the server with this number, and to no other. It is
// for a caller that tries several servers at once.
func WithServer(ctx context.Context, server int) context.Context {
	return context.WithValue(ctx, serverKey{}, server)
}

// RoundTrip sends a request to the current server or, if it cannot connect to that, to another.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if server, chosen := request.Context().Value(serverKey{}).(int); chosen || len(t.URLs()) == 1 {
		response, err := t.send(request.Context(), request, server, func() {})
		if request.Context().Err() == nil {
			t.noteResult(request, server, response)
		} else {
			// The caller has given up, and chooses the next server itself.
			t.Refresh(request.Context())
		}
		return response, err
	}
	server, response, err := t.sendToFirstConnected(request)
	if err == nil {
		t.SetCurrent(server)
	}
	t.noteResult(request, server, response)
	return response, err
}

// send sends a request to one server. It calls connected just before it writes the request.
func (t *Transport) send(ctx context.Context, request *http.Request, server int, connected func()) (*http.Response, error) {
	loaded := t.config()
	target, requestedHost := loaded.server(server), request.URL.Host
	ctx, abandonDial := traceDial(ctx, connected)
	defer abandonDial()
	request = request.Clone(ctx)
	request.URL.Scheme, request.URL.Host, request.Host = target.Scheme, target.Host, ""
	request.URL.Path = strings.TrimSuffix(target.Path, "/") + request.URL.Path
	request.Header.Del("User-Agent")

	response, err := loaded.transport.RoundTrip(request)
	if err != nil && target.Host != requestedHost {
		return nil, fmt.Errorf("through %s: %w", target.Host, err)
	}
	if err == nil && response.StatusCode == http.StatusSwitchingProtocols {
		t.CloseIdleConnections() // a stream needs no other connection
	}
	return response, err
}

// noteResult turns to the next server and reloads the configuration, if a request has failed in a
// way that those might cure. response is nil if there was none.
func (t *Transport) noteResult(request *http.Request, server int, response *http.Response) {
	// A conflict comes from etcd, so every replica would return it. A busy server would only get
	// busier if its clients made new connections.
	if response != nil && (response.StatusCode < http.StatusBadRequest ||
		response.StatusCode == http.StatusConflict || response.StatusCode == http.StatusTooManyRequests) {
		return
	}
	t.mu.Lock()
	// A server that refuses a stream may well take plain heartbeats.
	if refusedStream := response != nil && request.Header.Get("Upgrade") != ""; t.current == server && !refusedStream {
		t.current = (server + 1) % len(t.loaded.servers)
	}
	t.mu.Unlock()
	t.Refresh(request.Context())
}

// Refresh calls Reload, and uses its result if that is valid.
func (t *Transport) Refresh(ctx context.Context) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.reload(); err != nil {
		klog.FromContext(ctx).V(1).Info("Keeping the kubeconfig as it was", "err", err)
	}
}

func (t *Transport) reload() error {
	if t.Reload == nil {
		return nil
	}
	config, err := t.Reload()
	if err != nil || config == nil {
		return err
	}
	loaded, err := load(config, t.hosts)
	if err != nil {
		return err
	}
	loaded.order = t.loaded.order // the servers keep their numbers
	utilnet.CloseIdleConnectionsFor(t.loaded.transport)
	t.loaded = loaded
	return nil
}

// CloseIdleConnections closes the connections that carry no request.
func (t *Transport) CloseIdleConnections() {
	utilnet.CloseIdleConnectionsFor(t.config().transport)
}
