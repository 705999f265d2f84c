package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"reflect"
	"strings"
	"sync"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

// connection is an http.RoundTripper over one or more servers. After a failed request it switches
// to the next server, and reads the kubeconfig again, so that renewed credentials need no restart
// of the service. It never retries a request: package heartbeat does that.
type connection struct {
	kubeconfig, context string
	servers             []string
	// namespace and identity are read from the kubeconfig once, at startup.
	namespace string
	identity  pki.Peer

	mu       sync.Mutex
	loaded   *loadedKubeconfig
	failures int // modulo the number of servers, the index of the current one
}

// loadedKubeconfig is what was built from one version of the kubeconfig.
type loadedKubeconfig struct {
	config    *rest.Config
	servers   []*url.URL
	transport http.RoundTripper
}

func newConnection(kubeconfig, context string, servers []string) (*connection, error) {
	for _, server := range servers {
		if u, err := url.Parse(server); err != nil || u.Scheme != "https" || u.Hostname() == "" {
			return nil, fmt.Errorf("--server %q: want a URL such as https://192.0.2.1:6443", server)
		}
	}
	c := &connection{kubeconfig: kubeconfig, context: context, servers: servers}
	loader := c.loader()
	err := c.load(loader)
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("--kubeconfig: no server is configured; \"peer-apiserver issue peer\" writes such a file")
	}
	if err == nil {
		c.identity = identityOf(c.loaded.config)
		c.namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	return c, nil
}

func (c *connection) loader() clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = c.kubeconfig, nil
	overrides := &clientcmd.ConfigOverrides{CurrentContext: c.context}
	if len(c.servers) > 0 {
		overrides.ClusterInfo.Server = c.servers[0]
	}
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

// load replaces c.loaded if the kubeconfig has changed.
func (c *connection) load(loader clientcmd.ClientConfig) error {
	config, err := loader.ClientConfig()
	if err != nil {
		return err
	}
	// HTTP/2 would keep using a dead connection after a request on it has timed out.
	config.NextProtos = []string{"http/1.1"}
	config.UserAgent = "peer-agent/" + version.String()
	if c.loaded != nil && sameCredentials(c.loaded.config, config) {
		return nil
	}

	next := &loadedKubeconfig{config: config}
	hosts := c.servers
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
	if next.transport, err = rest.TransportFor(named); err != nil {
		return err
	}
	c.loaded = next
	return nil
}

func sameCredentials(a, b *rest.Config) bool {
	return a.Host == b.Host && a.BearerToken == b.BearerToken && reflect.DeepEqual(a.TLSClientConfig, b.TLSClientConfig)
}

func (c *connection) current() (http.RoundTripper, *url.URL, int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.loaded.transport, c.loaded.servers[c.failures%len(c.loaded.servers)], c.failures
}

// failOver switches to the next server. failures is the count that current returned before the
// request, so that concurrent requests that all fail cause only one switch.
func (c *connection) failOver(ctx context.Context, failures int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failures != failures {
		return
	}
	c.failures++
	if err := c.load(c.loader()); err != nil {
		klog.FromContext(ctx).V(1).Info("Keeping the kubeconfig as it was", "err", err)
	}
}

// RoundTrip sends a request to the current server.
func (c *connection) RoundTrip(request *http.Request) (*http.Response, error) {
	transport, server, failures := c.current()
	requestedHost := request.URL.Host
	request = request.Clone(request.Context())
	request.URL.Scheme, request.URL.Host, request.Host = server.Scheme, server.Host, ""
	request.URL.Path = strings.TrimSuffix(server.Path, "/") + request.URL.Path
	request.Header.Del("User-Agent")

	response, err := transport.RoundTrip(request)
	// A conflict comes from etcd, so every replica would return it. Any other error may be
	// particular to this replica.
	if err != nil || response.StatusCode >= http.StatusBadRequest && response.StatusCode != http.StatusConflict {
		c.failOver(request.Context(), failures)
	}
	if err != nil && server.Host != requestedHost {
		return nil, fmt.Errorf("through %s: %w", server.Host, err)
	}
	return response, err
}

// closeIdle closes the idle connections. Once their local address is gone, a request on one would
// hang.
func (c *connection) closeIdle() {
	transport, _, _ := c.current()
	utilnet.CloseIdleConnectionsFor(transport)
}

// sourceAddress returns the address from which this machine reaches the server, and the server's.
func (c *connection) sourceAddress(ctx context.Context) (source, destination netip.Addr, err error) {
	_, server, failures := c.current()
	// Connecting a UDP socket picks the route and sends nothing.
	conn, err := (&net.Dialer{}).DialContext(ctx, "udp", net.JoinHostPort(server.Hostname(), "443"))
	if err != nil {
		c.failOver(ctx, failures)
		return source, destination, fmt.Errorf("finding the route to the server, for lack of --address: %w", err)
	}
	defer conn.Close()
	ip := func(address net.Addr) netip.Addr {
		return address.(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone("")
	}
	return ip(conn.LocalAddr()), ip(conn.RemoteAddr()), nil
}
