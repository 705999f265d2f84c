package protocol

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"sync"

	"k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"
)

// Credentials are one end's files. They are read for each new connection, so a
// renewal needs no restart.
type Credentials struct {
	caFile, certFile, keyFile string

	mu        sync.Mutex
	authority *x509.CertPool
	pair      tls.Certificate
}

// LoadCredentials reads the other end's authority, and this end's certificate and
// key, which may share a file.
func LoadCredentials(caFile, certFile, keyFile string) (*Credentials, error) {
	c := &Credentials{caFile: caFile, certFile: certFile, keyFile: keyFile}
	if err := c.reload(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Credentials) reload() error {
	pems := map[string][]byte{}
	for _, file := range []string{c.caFile, c.certFile, c.keyFile} {
		content, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		pems[file] = bytes.TrimPrefix(content, []byte("\ufeff"))
	}
	authority, err := cert.NewPoolFromBytes(pems[c.caFile])
	if err != nil {
		return fmt.Errorf("%s: %w", c.caFile, err)
	}
	c.authority = authority
	pair, err := tls.X509KeyPair(pems[c.certFile], pems[c.keyFile])
	if err != nil {
		return fmt.Errorf("certificate %s with key %s: %w", c.certFile, c.keyFile, err)
	}
	c.pair = pair
	return nil
}

// Certificate returns this end's certificate, as last read.
func (c *Credentials) Certificate() *x509.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pair.Leaf
}

// Config returns the settings for one connection, as its client or its server.
func (c *Credentials) Config() *tls.Config {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Between the two writes of a renewal, the certificate and the key do not match.
	if err := c.reload(); err != nil {
		klog.Background().Error(err, "Cannot reload TLS files; using the last good ones")
	}
	return &tls.Config{
		MinVersion:   tls.VersionTLS12,
		NextProtos:   []string{"h2", "http/1.1"},
		Certificates: []tls.Certificate{c.pair},
		RootCAs:      c.authority,
		ClientCAs:    c.authority,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}
}
