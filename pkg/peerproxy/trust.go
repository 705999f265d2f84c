package peerproxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/server/dynamiccertificates"
)

const (
	// serverName makes a replica answer with its replica certificate, whatever it shows to clients.
	serverName = "replica.peer-apiserver.io"
	// dialTimeout includes the handshake, which is where a frozen replica stalls.
	dialTimeout = 3 * time.Second
)

// trust follows the certificate files. The server's secure serving watches them.
type trust struct {
	ca   *dynamiccertificates.DynamicFileCAContent
	pair *dynamiccertificates.DynamicFileSNIContent

	reloading sync.Mutex
	current   atomic.Pointer[credentials]
}

// credentials are one state of the files. Connections belong to it, since each
// goes on showing the certificate that it began with, also after that expires.
type credentials struct {
	certificate tls.Certificate
	options     x509.VerifyOptions
	// verified maps certificates to their expiry, which saves checking a signature for each request.
	verified sync.Map

	transport *http.Transport
	// upgrades speaks only HTTP/1.1, as WebSocket and SPDY need.
	upgrades *http.Transport
}

func newTrust(caFile, certFile, keyFile string) (t *trust, err error) {
	t = &trust{}
	if t.ca, err = dynamiccertificates.NewDynamicCAContentFromFile("replica-ca", caFile); err != nil {
		return nil, fmt.Errorf("the replicas' CA in %s: %w", caFile, err)
	}
	if t.pair, err = dynamiccertificates.NewDynamicSNIContentFromFiles("replica-cert", certFile, keyFile, serverName); err == nil {
		err = t.reload()
	}
	if err != nil {
		return nil, fmt.Errorf("the replica's certificate in %s and key in %s: %w", certFile, keyFile, err)
	}
	own := t.current.Load()
	if own.certificate.Leaf.Subject.CommonName == "" {
		return nil, fmt.Errorf("the certificate in %s needs a common name, the same on every replica", certFile)
	}
	var chain []*x509.Certificate
	for _, der := range own.certificate.Certificate {
		certificate, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", certFile, err)
		}
		chain = append(chain, certificate)
	}
	if err := own.verify(chain); err != nil {
		return nil, fmt.Errorf("%s is not a client certificate from the CA in %s: %w", certFile, caFile, err)
	}
	t.ca.AddListener(t)
	t.pair.AddListener(t)
	return t, nil
}

// Enqueue is called when a file has changed.
func (t *trust) Enqueue() {
	_ = t.reload() // The library announces only a pair that it has parsed.
}

func (t *trust) reload() (err error) {
	t.reloading.Lock()
	defer t.reloading.Unlock()
	c := &credentials{}
	if c.certificate, err = tls.X509KeyPair(t.pair.CurrentCertKeyContent()); err != nil {
		return err
	}
	c.options, _ = t.ca.VerifyOptions()
	c.transport, c.upgrades = c.newTransport("h2", "http/1.1"), c.newTransport("http/1.1")
	if old := t.current.Swap(c); old != nil {
		old.transport.CloseIdleConnections()
		old.upgrades.CloseIdleConnections()
	}
	return nil
}

// verify returns nil if the chain is that of a replica. The common name matters
// because the CA may be one that also signs for users or nodes.
func (c *credentials) verify(chain []*x509.Certificate) error {
	if len(chain) == 0 {
		return errors.New("no certificate")
	}
	leaf := chain[0]
	if expiry, ok := c.verified.Load(string(leaf.Raw)); ok && time.Now().Before(expiry.(time.Time)) {
		return nil
	}
	options := c.options
	options.Intermediates = x509.NewCertPool()
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	chains, err := leaf.Verify(options)
	if err != nil {
		return err
	}
	if got, want := leaf.Subject.CommonName, c.certificate.Leaf.Subject.CommonName; got != want || got == "" {
		return fmt.Errorf("the certificate's common name is %q, and that of replicas is %q", got, want)
	}
	expiry := leaf.NotAfter
	for _, certificate := range chains[0] {
		if certificate.NotAfter.Before(expiry) {
			expiry = certificate.NotAfter
		}
	}
	c.verified.Store(string(leaf.Raw), expiry)
	return nil
}

// dialError proves that nothing of a request was sent.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

func (c *credentials) newTransport(protocols ...string) *http.Transport {
	dialer := &tls.Dialer{
		NetDialer: &net.Dialer{Timeout: dialTimeout},
		Config: &tls.Config{
			MinVersion: tls.VersionTLS12,
			NextProtos: protocols,
			ServerName: serverName,
			// The usual check wants a host name. This one is the same as the far end makes of us.
			InsecureSkipVerify:   true,
			VerifyConnection:     func(state tls.ConnectionState) error { return c.verify(state.PeerCertificates) },
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &c.certificate, nil },
		},
	}
	return &http.Transport{
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, dialError{err}
			}
			return conn, nil
		},
		ForceAttemptHTTP2: true,
		// Without pings, a watch through a frozen replica would stay silent for good.
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 2 * time.Second, PingTimeout: 3 * time.Second},
		DisableCompression:  true,
		MaxIdleConnsPerHost: 32,
		IdleConnTimeout:     time.Minute,
	}
}
