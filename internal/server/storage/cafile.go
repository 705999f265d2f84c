package storage

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"slices"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// caFollower makes etcd clients follow a replaced --etcd-cafile.
//
// The clients that k8s.io/apiserver makes read that file once, and only their dialer can
// be replaced. So they are given the file's first CAs, and a private CA that exists only in
// memory. While the file is unchanged they talk to etcd directly. After a change, the dialer
// verifies etcd against the new file, and relays for the client with a private certificate.
type caFollower struct {
	cas      func() []byte
	firstCAs []byte
	// clientCertificate is nil without --etcd-certfile.
	clientCertificate func() *tls.Certificate
	private           *pki.CA
}

func newCAFollower(cas func() []byte, clientCertificate func() *tls.Certificate) (*caFollower, error) {
	private, err := pki.NewCA("etcd relay", time.Now())
	return &caFollower{cas: cas, firstCAs: cas(), clientCertificate: clientCertificate, private: private}, err
}

// clientCAs returns the CAs, as PEM, that the clients must trust.
func (f *caFollower) clientCAs() []byte { return slices.Concat(f.firstCAs, f.private.Cert) }

func (f *caFollower) dialer(dial utilnet.DialFunc) utilnet.DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		cas := f.cas()
		if err != nil || bytes.Equal(cas, f.firstCAs) {
			return conn, err
		}
		host, _, _ := net.SplitHostPort(address) // The dial has accepted the address.
		relayed, err := f.relay(ctx, conn, host, cas)
		if err != nil {
			_ = conn.Close()
		}
		return relayed, err
	}
}

// relay verifies the etcd member at the other end of conn, and returns the client's end of a pipe to it.
func (f *caFollower) relay(ctx context.Context, conn net.Conn, host string, cas []byte) (net.Conn, error) {
	config := &tls.Config{ServerName: host, RootCAs: x509.NewCertPool(), NextProtos: []string{"h2"}}
	config.RootCAs.AppendCertsFromPEM(cas)
	if f.clientCertificate != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return f.clientCertificate(), nil }
	}
	member := tls.Client(conn, config)
	if err := member.HandshakeContext(ctx); err != nil {
		return nil, err
	}

	issued, err := f.private.Issue(pki.Subject{Name: "etcd relay", Hosts: []string{host}}, time.Hour)
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(issued.Cert, issued.Key)
	if err != nil {
		return nil, err
	}
	clientEnd, relayEnd := net.Pipe()
	// A pipe has no buffer, so a session ticket would block while the client writes too.
	client := tls.Server(relayEnd, &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: config.NextProtos, SessionTicketsDisabled: true})
	copyThenClose := func(to io.Writer, from io.Reader) {
		_, _ = io.Copy(to, from)
		_, _ = relayEnd.Close(), conn.Close()
	}
	go copyThenClose(member, client)
	go copyThenClose(client, member)
	return clientEnd, nil
}
