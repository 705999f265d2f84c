// Package failover is the agent's transport: an http.RoundTripper over the replicas of one server,
// and a small PeerEndpoint client on top of it.
package failover

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"sync"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

// Transport sends each request to the current server, and switches to the next after a failure. It
// shares no connection with another Transport.
type Transport struct {
	// Reload, if set before the first request, is called after a failure. It returns the
	// configuration to use from then on, or nil if that has not changed.
	Reload func() (*rest.Config, error)

	hosts []string

	mu       sync.Mutex
	loaded   *loadedConfig
	failures int // modulo the number of servers, the index of the current one
}

// loadedConfig is what was built from one version of the configuration.
type loadedConfig struct {
	config    *rest.Config
	servers   []*url.URL
	transport http.RoundTripper
}

// New returns a Transport with the credentials of config. With no servers, it uses config.Host.
func New(config *rest.Config, servers []string) (*Transport, error) {
	t := &Transport{hosts: servers}
	return t, t.load(config)
}

func (t *Transport) load(config *rest.Config) error {
	config = rest.CopyConfig(config)
	// HTTP/2 would keep using a dead connection after a request on it has timed out.
	config.NextProtos = []string{"http/1.1"}
	config.UserAgent = "peer-agent/" + version.String()
	if t.loaded != nil && sameCredentials(t.loaded.config, config) {
		return nil
	}

	next := &loadedConfig{config: config}
	hosts := t.hosts
	if len(hosts) == 0 {
		hosts = []string{config.Host}
	}
	for _, host := range hosts {
		server, _, err := rest.DefaultServerUrlFor(&rest.Config{Host: host, TLSClientConfig: config.TLSClientConfig})
		if err != nil {
			return err
		}
		next.servers = append(next.servers, server)
	}
	named := rest.CopyConfig(config)
	httpproxy.NameInErrors(named)
	if named.Dial == nil {
		named.Dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	var err error
	if next.transport, err = rest.TransportFor(named); err != nil {
		return err
	}
	t.loaded = next
	return nil
}

func sameCredentials(a, b *rest.Config) bool {
	return a.Host == b.Host && a.BearerToken == b.BearerToken && reflect.DeepEqual(a.TLSClientConfig, b.TLSClientConfig)
}

func (t *Transport) current() (http.RoundTripper, *url.URL, int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.loaded.transport, t.loaded.servers[t.failures%len(t.loaded.servers)], t.failures
}

// Server returns the current server, and a function that reports that it could not be reached.
func (t *Transport) Server() (server *url.URL, failed func(context.Context)) {
	_, server, failures := t.current()
	return server, func(ctx context.Context) { t.failOver(ctx, failures) }
}

// failOver switches to the next server. failures is the count that current returned before the
// request, so that concurrent requests that all fail cause only one switch.
func (t *Transport) failOver(ctx context.Context, failures int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failures != failures {
		return
	}
	t.failures++
	if t.Reload == nil {
		return
	}
	config, err := t.Reload()
	if err == nil && config != nil {
		err = t.load(config)
	}
	if err != nil {
		klog.FromContext(ctx).V(1).Info("Keeping the kubeconfig as it was", "err", err)
	}
}

// RoundTrip sends a request to the current server.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	transport, server, failures := t.current()
	requestedHost := request.URL.Host
	request = request.Clone(request.Context())
	request.URL.Scheme, request.URL.Host, request.Host = server.Scheme, server.Host, ""
	request.URL.Path = strings.TrimSuffix(server.Path, "/") + request.URL.Path
	request.Header.Del("User-Agent")

	response, err := transport.RoundTrip(request)
	// A conflict comes from etcd, so every replica would return it. Any other error may be
	// particular to this replica.
	if err != nil || response.StatusCode >= http.StatusBadRequest && response.StatusCode != http.StatusConflict {
		t.failOver(request.Context(), failures)
	}
	if err != nil && server.Host != requestedHost {
		return nil, fmt.Errorf("through %s: %w", server.Host, err)
	}
	return response, err
}

// CloseIdleConnections closes the connections that carry no request.
func (t *Transport) CloseIdleConnections() {
	transport, _, _ := t.current()
	utilnet.CloseIdleConnectionsFor(transport)
}
