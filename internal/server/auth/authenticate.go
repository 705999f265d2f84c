package auth

import (
	"crypto/subtle"
	"crypto/x509"
	"fmt"
	"math"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// Loopback recognises the server's own requests by their bearer token.
func Loopback(token string) authenticator.Request {
	want := []byte("Bearer " + token)
	self := &serverUser{user.DefaultInfo{Name: user.APIServerUser, Groups: []string{user.AllAuthenticated, user.SystemPrivilegedGroup}}}
	return authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		if subtle.ConstantTimeCompare([]byte(req.Header.Get("Authorization")), want) != 1 {
			return nil, false, nil
		}
		return &authenticator.Response{User: self}, true, nil
	})
}

// Admins recognises certificates from the admin authority.
func Admins(ca *pki.CA) authenticator.Request {
	return newCertificates(ca, func(cert *x509.Certificate) (user.Info, error) {
		return newAdminUser(cert.Subject.CommonName), nil
	})
}

// Peers recognises certificates from the peer authority.
func Peers(ca *pki.CA) authenticator.Request {
	return newCertificates(ca, func(cert *x509.Certificate) (user.Info, error) {
		peer, err := pki.PeerOf(cert)
		return newPeerUser(peer), err
	})
}

// certificates authenticates the clients of one of our own CAs.
type certificates struct {
	ca       *pki.CA
	identify func(*x509.Certificate) (user.Info, error)
	verified *pki.VerifiedCache[user.Info]
}

func newCertificates(ca *pki.CA, identify func(*x509.Certificate) (user.Info, error)) *certificates {
	// Our CAs change only at a restart, so a certificate stays verified until it expires.
	return &certificates{ca: ca, identify: identify, verified: pki.NewVerifiedCache[user.Info](math.MaxInt64, clock.RealClock{})}
}

func (c *certificates) AuthenticateRequest(req *http.Request) (*authenticator.Response, bool, error) {
	if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 || !c.ca.NamedAsIssuerOf(req.TLS.PeerCertificates[0]) {
		return nil, false, nil
	}
	// Our CAs sign no intermediates.
	leaf := req.TLS.PeerCertificates[:1]
	info, err := c.verified.Verify(leaf, func() (user.Info, error) {
		options := x509.VerifyOptions{Roots: c.ca.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
		if err := pki.VerifyChain(leaf, options); err != nil {
			return nil, fmt.Errorf("certificate of %q: %w", leaf[0].Subject.CommonName, err)
		}
		return c.identify(leaf[0])
	})
	if err != nil {
		return nil, false, err
	}
	return &authenticator.Response{User: info}, true, nil
}
