package peerproxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

const (
	// serverName is the SNI name for which a replica presents its replica certificate, and not the
	// one that clients see.
	serverName = "replica.peer-apiserver.io"
	// dialTimeout includes the handshake, which is where a frozen replica stalls.
	dialTimeout = 3 * time.Second
	// verifiedTTL is how long a certificate is still accepted after its CA has expired.
	verifiedTTL = 10 * time.Second
)

// trust has the current credentials. The API server's listener uses the same files, so
// k8s.io/apiserver watches them, and calls Enqueue when they change.
type trust struct {
	ca   *dynamiccertificates.DynamicFileCAContent
	pair *dynamiccertificates.DynamicFileSNIContent

	reloading sync.Mutex
	current   atomic.Pointer[credentials]
}

// credentials are one version of the files. Each version has transports of its own,
// because a connection keeps the certificate that it began with, even once that expires.
type credentials struct {
	certificate tls.Certificate
	options     x509.VerifyOptions
	verified    *pki.VerifiedCache[struct{}]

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
	chain, err := x509.ParseCertificates(slices.Concat(own.certificate.Certificate...))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", certFile, err)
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
	c := &credentials{verified: pki.NewVerifiedCache[struct{}](verifiedTTL, clock.RealClock{})}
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
	_, err := c.verified.Verify(chain, func() (struct{}, error) { return struct{}{}, pki.VerifyChain(chain, c.options) })
	if err != nil {
		return err
	}
	if got, want := chain[0].Subject.CommonName, c.certificate.Leaf.Subject.CommonName; got != want || got == "" {
		return fmt.Errorf("the certificate's common name is %q, and that of replicas is %q", got, want)
	}
	return nil
}

// dialError wraps an error from before any part of the request was sent.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

func (c *credentials) newTransport(protocols ...string) *http.Transport {
	dialer := &tls.Dialer{
		NetDialer: &net.Dialer{Timeout: dialTimeout},
		Config: &tls.Config{
			MinVersion: tls.VersionTLS12,
			NextProtos: protocols,
			ServerName: serverName,
			// The built-in check needs a host name, and replicas are reached by changing addresses.
			// VerifyConnection makes the same check that the other replica makes of this one.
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
