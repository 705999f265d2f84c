package auth

import (
	"context"
	"crypto/subtle"
	"crypto/x509"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

const (
	// Admins and viewers are marked by group, not by Go type, so that it survives rerouting to another
	// replica. Only a standalone server honours these groups, and there no other authenticator can grant them.
	adminGroup    = "peer-apiserver:admins"
	viewerGroup   = "peer-apiserver:viewers"
	peerGroup     = "peer-apiserver:peers"
	balancerGroup = "peer-apiserver:balancers"
)

type serverUser struct{ user.DefaultInfo }

// IsServer tells whether a request came with this process's loopback credential.
func IsServer(ctx context.Context) bool {
	info, _ := request.UserFrom(ctx)
	_, ok := info.(*serverUser)
	return ok
}

// IsPeer tells whether a user has the certificate of a peer or of a joined balancer host.
func IsPeer(info user.Info) bool {
	_, ok := info.(*peerUser)
	return ok
}

// HasJoined tells whether a user is a machine that has joined.
func HasJoined(info user.Info) bool {
	machine, ok := info.(*peerUser)
	return ok && machine.joined != nil
}

// BalancerHost returns the name and provider of the joined balancer host that made a request, or empty strings.
func BalancerHost(ctx context.Context) (name, provider string) {
	info, _ := request.UserFrom(ctx)
	if host, ok := info.(*peerUser); ok && host.isHost() {
		return host.Peer.Name, host.joined.Provider
	}
	return "", ""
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

// certifiedUser reads a verified certificate of the role's CA.
func certifiedUser(role pki.Role, cert *x509.Certificate) (user.Info, error) {
	switch role {
	case pki.Admin:
		return &user.DefaultInfo{Name: "peer-apiserver:admin:" + cert.Subject.CommonName, Groups: []string{adminGroup, user.AllAuthenticated}}, nil
	case pki.Viewer:
		return &user.DefaultInfo{Name: "peer-apiserver:viewer:" + cert.Subject.CommonName, Groups: []string{viewerGroup, user.AllAuthenticated}}, nil
	}
	return machineOf(role, cert)
}
