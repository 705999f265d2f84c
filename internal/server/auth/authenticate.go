package auth

import (
	"crypto/sha256"
	"crypto/subtle"
	"crypto/x509"
	"fmt"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"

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
func Admins(ca *pki.Authority) authenticator.Request {
	return newCertificates(ca, func(cert *x509.Certificate) (user.Info, error) {
		return newAdminUser(cert.Subject.CommonName), nil
	})
}

// Peers recognises certificates from the peer authority.
func Peers(ca *pki.Authority) authenticator.Request {
	return newCertificates(ca, func(cert *x509.Certificate) (user.Info, error) {
		peer, err := pki.PeerOf(cert)
		return newPeerUser(peer), err
	})
}

// rememberedCertificates is well above the peers that one replica serves.
const rememberedCertificates = 1 << 16

// certificates remembers what it has verified until that expires. The library's
// x509 authenticator checks the signature on every request, which would be the
// largest cost of a heartbeat.
type certificates struct {
	ca       *pki.Authority
	identify func(*x509.Certificate) (user.Info, error)
	verified *cache.LRUExpireCache
}

func newCertificates(ca *pki.Authority, identify func(*x509.Certificate) (user.Info, error)) *certificates {
	return &certificates{ca: ca, identify: identify, verified: cache.NewLRUExpireCache(rememberedCertificates)}
}

func (c *certificates) AuthenticateRequest(req *http.Request) (*authenticator.Response, bool, error) {
	if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 {
		return nil, false, nil
	}
	cert := req.TLS.PeerCertificates[0]
	if !c.ca.NamedAsIssuerOf(cert) {
		return nil, false, nil
	}
	key := sha256.Sum256(cert.Raw)
	if info, ok := c.verified.Get(key); ok {
		return &authenticator.Response{User: info.(user.Info)}, true, nil
	}
	options := x509.VerifyOptions{Roots: c.ca.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if _, err := cert.Verify(options); err != nil {
		return nil, false, fmt.Errorf("certificate of %q: %w", cert.Subject.CommonName, err)
	}
	info, err := c.identify(cert)
	if err != nil {
		return nil, false, err
	}
	c.verified.Add(key, info, time.Until(cert.NotAfter))
	return &authenticator.Response{User: info}, true, nil
}
