// Package pki keeps the server's certificate authorities (CAs) and issues from them,
// follows certificate files when they are replaced, and caches verified certificates.
//
// Each role has its own CA, so a certificate is good for that role alone, whatever
// its subject says. The agent links this package, so it must not import k8s.io/api.
package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const (
	caLifetime = 10 * 365 * 24 * time.Hour
	// caBackdate covers a CA that is made while the clock is far ahead: it stays valid
	// once the clock is corrected. Renewing it would not fix the copies that clients have.
	caBackdate = caLifetime
	// backdate lets hosts with a slow clock accept a new certificate.
	backdate = time.Hour
)

// KeyPair is a certificate and its private key, as PEM.
type KeyPair struct {
	Cert, Key []byte
}

// CA signs the certificates of one role.
type CA struct {
	KeyPair
	cert   *x509.Certificate
	signer crypto.Signer
}

// NewCA makes a self-signed CA with a new key.
func NewCA(role Role, now time.Time) (*CA, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return selfSign(&x509.Certificate{Subject: role.caName(), NotBefore: now, NotAfter: now}, key, now)
}

func (r Role) caName() pkix.Name { return pkix.Name{CommonName: "peer-apiserver " + string(r) + " CA"} }

// selfSign makes a CA certificate that is valid around now. The validity is never narrower than
// identity's, so a replica with a wrong clock cannot make a shared CA invalid for the others.
func selfSign(identity *x509.Certificate, key crypto.Signer, now time.Time) (*CA, error) {
	return signCA(identity, key,
		slices.MinFunc([]time.Time{identity.NotBefore, now.Add(-caBackdate)}, time.Time.Compare),
		slices.MaxFunc([]time.Time{identity.NotAfter, now.Add(caLifetime)}, time.Time.Compare))
}

// signCA makes a CA certificate with the name and key ID of identity. It copies their
// raw bytes, since verifiers compare those, and a name that is encoded again may differ.
func signCA(identity *x509.Certificate, key crypto.Signer, notBefore, notAfter time.Time) (*CA, error) {
	template := &x509.Certificate{
		Subject:               identity.Subject,
		RawSubject:            identity.RawSubject,
		SubjectKeyId:          identity.SubjectKeyId,
		NotBefore:             notBefore,
		NotAfter:              notAfter,
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}
	cert, certErr := sign(template, key.Public(), template, key)
	keyPEM, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	return parseCA(KeyPair{Cert: cert, Key: keyPEM})
}

func parseCA(pair KeyPair) (*CA, error) {
	parsed, err := tls.X509KeyPair(pair.Cert, pair.Key)
	if err != nil {
		return nil, err
	}
	signer, ok := parsed.PrivateKey.(crypto.Signer)
	if !ok || !parsed.Leaf.IsCA {
		return nil, errors.New("not a CA certificate")
	}
	return &CA{KeyPair: pair, cert: parsed.Leaf, signer: signer}, nil
}

// renewed signs a CA's certificate again if it is near expiry or not valid yet. The key and
// name stay the same, so what the CA has issued stays valid. A CA that is not self-signed,
// such as an operator's intermediate, is returned as it is.
func (ca *CA) renewed(now time.Time) (*CA, error) {
	current := !now.Before(ca.cert.NotBefore) && now.Before(renewalTime(ca.cert))
	if current || ca.cert.CheckSignatureFrom(ca.cert) != nil {
		return ca, nil
	}
	return selfSign(ca.cert, ca.signer, now)
}

// renewalTime is when a third of a CA's life is left, not counting its backdating.
func renewalTime(cert *x509.Certificate) time.Time {
	return cert.NotAfter.Add(-min(cert.NotAfter.Sub(cert.NotBefore), caLifetime) / 3)
}

// CheckDates returns an error unless the CA is valid at a time.
func (ca *CA) CheckDates(now time.Time) error { return CheckDates(ca.cert, now) }

// Pool returns a pool that trusts this CA alone.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.cert)
	return pool
}

// KeyHash identifies the CA. It stays the same when the CA is renewed.
func (ca *CA) KeyHash() string { return KeyHash(ca.cert.RawSubjectPublicKeyInfo) }

// Issue signs a certificate with a new key.
func (ca *CA) Issue(subject Subject, lifetime time.Duration) (pair KeyPair, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return KeyPair{}, err
	}
	if pair.Cert, err = ca.Certify(subject, key.Public(), lifetime); err != nil {
		return KeyPair{}, err
	}
	pair.Key, err = keyutil.MarshalPrivateKeyToPEM(key)
	return pair, err
}

// Certify signs a certificate for someone else's key, and returns it as PEM. It never outlives the CA.
func (ca *CA) Certify(subject Subject, key crypto.PublicKey, lifetime time.Duration) ([]byte, error) {
	template := subject.template()
	now := time.Now()
	template.NotBefore, template.NotAfter = now.Add(-backdate), now.Add(lifetime)
	if template.NotAfter.After(ca.cert.NotAfter) {
		template.NotAfter = ca.cert.NotAfter
	}
	return sign(template, key, ca.cert, ca.signer)
}

func sign(template *x509.Certificate, key crypto.PublicKey, parent *x509.Certificate, parentKey crypto.Signer) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key, parentKey)
	if err != nil {
		return nil, fmt.Errorf("sign certificate for %q: %w", template.Subject.CommonName, err)
	}
	return certutil.EncodeCertificates(&x509.Certificate{Raw: der})
}

// NamedAsIssuerOf tells whether cert claims to come from this CA. It proves nothing.
func (ca *CA) NamedAsIssuerOf(cert *x509.Certificate) bool {
	return bytes.Equal(cert.RawIssuer, ca.cert.RawSubject)
}
