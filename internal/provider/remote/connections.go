package remote

// This file opens a client's connections, and closes those of a host that is revoked or removed.

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
)

// connection is one to a host, below TLS: net/http needs the *tls.Conn itself to speak HTTP/2.
type connection struct {
	net.Conn
	client *client
}

func (c *connection) Close() error {
	c.client.connections.Delete(c)
	return c.Conn.Close()
}

func (c *client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if c.lifetime.Err() != nil {
		return nil, errRemoved
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	tcp, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	host, _, _ := net.SplitHostPort(address)
	config := c.credentials.Config()
	config.ServerName = cmp.Or(c.serverName, host)
	tracked := &connection{Conn: tcp, client: c}
	conn := tls.Client(tracked, config)
	// Look at the certificate only after the handshake, in which the host proves that it has the key.
	if err = conn.HandshakeContext(ctx); err == nil {
		cert := conn.ConnectionState().PeerCertificates[0]
		c.certificate.Store(cert)
		c.connections.Store(tracked, cert)
		err = c.refusal(cert)
	}
	if err != nil {
		_ = tracked.Close()
		return nil, err
	}
	return conn, nil
}

// refusal says why a connection with this certificate must not be used.
func (c *client) refusal(cert *x509.Certificate) error {
	if c.lifetime.Err() != nil {
		return errRemoved
	}
	return c.checkRevoked(cert)
}

// closeRefused closes the connections that dial would now refuse, also those that are in use.
func (c *client) closeRefused() {
	for conn, cert := range c.connections.Range {
		if c.refusal(cert.(*x509.Certificate)) != nil {
			_ = conn.(*connection).Close()
		}
	}
}

// revocation says why the last certificate that the host showed is revoked, or is nil.
func (c *client) revocation() error {
	if cert := c.certificate.Load(); cert != nil {
		return c.checkRevoked(cert)
	}
	return nil
}

// close ends the client for good.
func (c *client) close() {
	c.endLifetime(errRemoved)
	c.closeRefused()
}
