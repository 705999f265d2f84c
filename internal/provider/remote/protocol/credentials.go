package protocol

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// Credentials are the TLS files of one end of the protocol. They are read for each
// new connection, so a renewal needs no restart.
type Credentials struct {
	cas     func() *x509.CertPool
	keyPair func() *tls.Certificate
}

// LoadCredentials reads the other end's CA, and this end's certificate and key,
// which may share a file. No path may be empty.
func LoadCredentials(caFile, certFile, keyFile string) (*Credentials, error) {
	cas, caErr := pki.FollowCAs(caFile)
	keyPair, keyPairErr := pki.FollowKeyPair(certFile, keyFile)
	if err := cmp.Or(caErr, keyPairErr); err != nil {
		return nil, err
	}
	return &Credentials{cas: cas, keyPair: keyPair}, nil
}

// NewCredentials is for an end that keeps the other end's CA and its own certificate in memory.
func NewCredentials(cas func() *x509.CertPool, keyPair func() *tls.Certificate) *Credentials {
	return &Credentials{cas: cas, keyPair: keyPair}
}

// Certificate returns this end's certificate.
func (c *Credentials) Certificate() *x509.Certificate { return c.keyPair().Leaf }

// Config returns the settings for one connection, as its client or its server.
func (c *Credentials) Config() *tls.Config {
	cas := c.cas()
	return &tls.Config{
		MinVersion:   tls.VersionTLS12,
		NextProtos:   []string{"h2", "http/1.1"},
		Certificates: []tls.Certificate{*c.keyPair()},
		RootCAs:      cas,
		ClientCAs:    cas,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}
}
