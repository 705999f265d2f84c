//go:build e2e

package framework

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// CA is a certificate authority made for one test.
type CA struct {
	// File holds its certificate.
	File string

	certificate *x509.Certificate
	key         crypto.Signer
}

// KeyPair names the files of a certificate and its key.
type KeyPair struct{ CertFile, KeyFile string }

// NewCA makes a self-signed CA.
func NewCA(t testing.TB, name string) *CA {
	t.Helper()
	key, _ := newKey(t)
	certificate, err := cert.NewSelfSignedCACert(cert.Config{CommonName: name}, key)
	Must(t, err)
	return &CA{File: writeCertificate(t, certificate.Raw), certificate: certificate, key: key}
}

// Issue makes a certificate that is valid both as a client certificate for this user and these groups, and as
// a serving certificate for hosts, which are DNS names or IPs.
func (ca *CA) Issue(t testing.TB, user string, groups []string, hosts ...string) KeyPair {
	t.Helper()
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(24 * time.Hour),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if address := net.ParseIP(host); address != nil {
			template.IPAddresses = append(template.IPAddresses, address)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	key, keyFile := newKey(t)
	der, err := x509.CreateCertificate(rand.Reader, template, ca.certificate, key.Public(), ca.key)
	Must(t, err)
	return KeyPair{CertFile: writeCertificate(t, der), KeyFile: keyFile}
}

func newKey(t testing.TB) (key crypto.Signer, file string) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	data, err := keyutil.MarshalPrivateKeyToPEM(key)
	Must(t, err)
	return key, WriteFile(t, "tls.key", string(data))
}

func writeCertificate(t testing.TB, der []byte) string {
	t.Helper()
	return WriteFile(t, "tls.crt", string(pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})))
}
