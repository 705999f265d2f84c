package auth

import (
	"context"
	"crypto/subtle"
	"crypto/x509"
	"fmt"
	"math"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

const (
	// Admins and viewers are marked by group, not by Go type, so that it survives rerouting to another
	// replica. Only a standalone server honours these groups, and there no other authenticator can grant them.
	adminGroup  = "peer-apiserver:admins"
	viewerGroup = "peer-apiserver:viewers"
	peerGroup   = "peer-apiserver:peers"
)

type serverUser struct{ user.DefaultInfo }

type peerUser struct {
	user.DefaultInfo
	pki.Peer
}

// IsServer tells whether a request came with this process's loopback credential.
func IsServer(ctx context.Context) bool {
	info, _ := request.UserFrom(ctx)
	_, ok := info.(*serverUser)
	return ok
}

// IsPeer tells whether a user has a peer's certificate.
func IsPeer(info user.Info) bool {
	_, ok := info.(*peerUser)
	return ok
}

// loopback recognises the server's own requests by their bearer token.
func loopback(token string) authenticator.Request {
	want := []byte("Bearer " + token)
	self := &serverUser{user.DefaultInfo{Name: user.APIServerUser, Groups: []string{user.AllAuthenticated, user.SystemPrivilegedGroup}}}
	return authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		if subtle.ConstantTimeCompare([]byte(req.Header.Get("Authorization")), want) != 1 {
			return nil, false, nil
		}
		return &authenticator.Response{User: self}, true, nil
	})
}

// admins recognises certificates from the admin CA.
func admins(ca *pki.CA) authenticator.Request {
	return issuedBy(ca, func(cert *x509.Certificate) (user.Info, error) {
		return &user.DefaultInfo{Name: "peer-apiserver:admin:" + cert.Subject.CommonName, Groups: []string{adminGroup, user.AllAuthenticated}}, nil
	})
}

// viewers recognises certificates from the viewer CA.
func viewers(ca *pki.CA) authenticator.Request {
	return issuedBy(ca, func(cert *x509.Certificate) (user.Info, error) {
		return &user.DefaultInfo{Name: "peer-apiserver:viewer:" + cert.Subject.CommonName, Groups: []string{viewerGroup, user.AllAuthenticated}}, nil
	})
}

// peers recognises certificates from the peer CA.
func peers(ca *pki.CA) authenticator.Request {
	return issuedBy(ca, func(cert *x509.Certificate) (user.Info, error) {
		peer, err := pki.PeerOf(cert)
		name := "peer-apiserver:peer:" + peer.Namespace + ":" + peer.Name
		return &peerUser{Peer: peer, DefaultInfo: user.DefaultInfo{Name: name, Groups: []string{peerGroup, user.AllAuthenticated}}}, err
	})
}

// issuedBy authenticates the clients of one of the server's own CAs.
func issuedBy(ca *pki.CA, identify func(*x509.Certificate) (user.Info, error)) authenticator.RequestFunc {
	// These CAs change only at a restart, so a certificate stays verified until it expires.
	verified := pki.NewVerifiedCache[user.Info](math.MaxInt64, clock.RealClock{})
	return func(req *http.Request) (*authenticator.Response, bool, error) {
		if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 || !ca.NamedAsIssuerOf(req.TLS.PeerCertificates[0]) {
			return nil, false, nil
		}
		// These CAs sign no intermediates.
		leaf := req.TLS.PeerCertificates[:1]
		info, err := verified.Verify(leaf, func() (user.Info, error) {
			options := x509.VerifyOptions{Roots: ca.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
			if err := pki.VerifyChain(leaf, options); err != nil {
				return nil, fmt.Errorf("certificate of %q: %w", leaf[0].Subject.CommonName, err)
			}
			return identify(leaf[0])
		})
		if err != nil {
			return nil, false, err
		}
		return &authenticator.Response{User: info}, true, nil
	}
}
