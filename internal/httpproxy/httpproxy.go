// Package httpproxy names the HTTP proxy in the errors of requests that went
// through one. Otherwise a proxy that refuses or hangs looks like a fault of the
// server, with an error such as "Forbidden".
package httpproxy

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpproxy"
	"k8s.io/client-go/rest"
)

// proxyError shows only the proxy's host, since its URL may contain a password.
type proxyError struct {
	err             error
	proxy, server   *url.URL
	fromEnvironment bool
}

func (e *proxyError) Unwrap() error { return e.err }

func (e *proxyError) Error() string {
	if !e.fromEnvironment {
		return fmt.Sprintf("%v (through the proxy %s, from the kubeconfig's proxy-url)", e.err, e.proxy.Host)
	}
	variable := "HTTPS_PROXY"
	if e.server.Scheme == "http" {
		variable = "HTTP_PROXY"
	}
	return fmt.Sprintf("%v (through the proxy %s, from %s; to connect directly, add %s to NO_PROXY)", e.err, e.proxy.Host, variable, e.server.Hostname())
}

// NameInErrors makes the clients of config name their proxy when a request gets no answer.
func NameInErrors(config *rest.Config) {
	configured := config.Proxy
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return &transport{next: next, configured: configured} })
}

type transport struct {
	next       http.RoundTripper
	configured func(*http.Request) (*url.URL, error) // nil if the environment decides
}

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if err == nil {
		return response, nil
	}
	if t.configured == nil {
		return nil, nameFromEnvironment(err, request.URL)
	}
	if proxy, _ := t.configured(request); proxy != nil {
		return nil, &proxyError{err: err, proxy: proxy, server: request.URL}
	}
	return nil, err
}

// WrappedRoundTripper lets client-go reach the connections underneath.
func (t *transport) WrappedRoundTripper() http.RoundTripper { return t.next }

// Explain is for a caller that is given a client, and so cannot use NameInErrors. If err is a request
// that got no answer, and the environment has a proxy for it, the result names that proxy.
func Explain(err error) error {
	var failed *url.Error
	if !errors.As(err, &failed) || errors.As(err, new(*proxyError)) {
		return err
	}
	server, parseErr := url.Parse(failed.URL)
	if parseErr != nil {
		return err
	}
	return nameFromEnvironment(err, server)
}

// GRPCRoute says how gRPC reaches an endpoint, which is a URL or a host and port. address is
// the host and port, or empty for a unix socket. proxy is nil for a direct connection.
// gRPC follows HTTPS_PROXY even where it does not use TLS.
func GRPCRoute(endpoint string) (address string, proxy *url.URL) {
	if strings.HasPrefix(endpoint, "unix:") || strings.HasPrefix(endpoint, "unixs:") {
		return "", nil
	}
	if u, err := url.Parse(endpoint); err == nil && u.Host != "" {
		endpoint = u.Host
	}
	proxy, _ = httpproxy.FromEnvironment().ProxyFunc()(&url.URL{Scheme: "https", Host: endpoint})
	return endpoint, proxy
}

// ExplainGRPC adds to err the proxy through which gRPC reaches an endpoint, if there is one.
func ExplainGRPC(err error, endpoint string) error {
	if address, proxy := GRPCRoute(endpoint); proxy != nil {
		return &proxyError{err: err, proxy: proxy, server: &url.URL{Scheme: "https", Host: address}, fromEnvironment: true}
	}
	return err
}

func nameFromEnvironment(err error, server *url.URL) error {
	if proxy, _ := httpproxy.FromEnvironment().ProxyFunc()(server); proxy != nil {
		return &proxyError{err: err, proxy: proxy, server: server, fromEnvironment: true}
	}
	return err
}
