package kubeapiserver

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"

	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// inClusterName is in the certificate of every conforming kube-apiserver.
const inClusterName = "kubernetes.default.svc"

// connection reaches one server at its own address, with the host's credentials:
// without them /readyz answers 401 where anonymous requests are off.
type connection struct {
	url    string
	client *http.Client
	close  func()
}

// connect dials nothing yet. It calls verified with the certificate's DNS names
// after each handshake. The server is verified even if the host's configuration
// says not to, since its address was not chosen by the operator.
func connect(host *rest.Config, endpoint netip.AddrPort, verified func(dnsNames []string)) (*connection, error) {
	hostURL, _, err := rest.DefaultServerUrlFor(host)
	if err != nil {
		return nil, err
	}
	tlsConfig, err := rest.TLSConfigFor(host)
	if err != nil {
		return nil, err
	}
	if tlsConfig == nil {
		tlsConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	// Asking for the configured name picks the certificate that the configured CA signed.
	tlsConfig.ServerName = cmp.Or(host.ServerName, hostURL.Hostname())
	tlsConfig.NextProtos = []string{"http/1.1"}
	names := []string{inClusterName, tlsConfig.ServerName, endpoint.Addr().String()}
	// The built-in verification takes one name. VerifyConnection replaces all of it.
	tlsConfig.InsecureSkipVerify = true
	tlsConfig.VerifyConnection = func(state tls.ConnectionState) error {
		if err := verify(state.PeerCertificates, tlsConfig.RootCAs, names); err != nil {
			return err
		}
		verified(state.PeerCertificates[0].DNSNames)
		return nil
	}

	// HTTP/1.1 drops the connection with a request that times out, so the next starts afresh.
	transport := &http.Transport{
		TLSClientConfig: tlsConfig,
		// A dial outlives the request that started it.
		DialContext:         (&net.Dialer{Timeout: listTimeout}).DialContext,
		TLSHandshakeTimeout: listTimeout,
	}
	authenticated, err := rest.HTTPWrappersForConfig(host, transport)
	if err != nil {
		return nil, err
	}
	return &connection{
		url: "https://" + endpoint.String(),
		client: &http.Client{
			Transport:     authenticated,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		close: transport.CloseIdleConnections,
	}, nil
}

func verify(chain []*x509.Certificate, roots *x509.CertPool, names []string) error {
	if err := pki.VerifyChain(chain, x509.VerifyOptions{Roots: roots}); err != nil {
		return fmt.Errorf("verifying its certificate against the cluster's CA: %w", err)
	}
	if !slices.ContainsFunc(names, func(name string) bool { return chain[0].VerifyHostname(name) == nil }) {
		return fmt.Errorf("its certificate is valid for none of %q", names)
	}
	return nil
}
