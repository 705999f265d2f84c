//go:build e2e

// Package certificates tests what the programs do and say when a certificate is out
// of date, or a proxy is in the way.
package certificates

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const year = 365 * 24 * time.Hour

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run at once than there are cores.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	framework.Main(m)
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	framework.Must(t, err)
	return content
}

// shifted signs a certificate again with its validity period moved by the given duration, as if the issuer's
// clock had been wrong. ca is the path of the CA's files without the extension.
func shifted(t *testing.T, certPEM []byte, ca string, by time.Duration) []byte {
	t.Helper()
	certs, err := certutil.ParseCertsPEM(certPEM)
	framework.Must(t, err)
	issuer, err := tls.LoadX509KeyPair(ca+".crt", ca+".key")
	framework.Must(t, err)
	cert := certs[0]
	cert.NotBefore, cert.NotAfter = cert.NotBefore.Add(by), cert.NotAfter.Add(by)
	der, err := x509.CreateCertificate(rand.Reader, cert, issuer.Leaf, cert.PublicKey, issuer.PrivateKey)
	framework.Must(t, err)
	return encode(t, der)
}

func encode(t *testing.T, der []byte) []byte {
	t.Helper()
	content, err := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	framework.Must(t, err)
	return content
}

// futureCAs returns a data directory with CAs like those that the first release creates when the clock is a
// year ahead.
func futureCAs(t *testing.T) string {
	dataDir := framework.TempDir(t)
	framework.Must(t, os.Mkdir(filepath.Join(dataDir, "pki"), 0o700))
	for _, role := range []string{"serving", "admin", "peer", "replica", "balancer"} {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		framework.Must(t, err)
		template := &x509.Certificate{
			Subject:   pkix.Name{CommonName: "peer-apiserver " + role + " CA"},
			NotBefore: time.Now().Add(year), NotAfter: time.Now().Add(11 * year),
			KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true,
		}
		der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
		framework.Must(t, err)
		keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
		framework.Must(t, err)
		ca := filepath.Join(dataDir, "pki", role+"-ca")
		framework.Must(t, os.WriteFile(ca+".crt", encode(t, der), 0o600))
		framework.Must(t, os.WriteFile(ca+".key", keyPEM, 0o600))
	}
	return dataDir
}

func mentions(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("%q is not in: %s", want, text)
	}
	return nil
}

func expectError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if err := mentions(fmt.Sprint(err), want); err != nil {
		t.Errorf("%s: %v", what, err)
	}
}
