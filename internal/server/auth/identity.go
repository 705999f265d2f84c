// Package auth decides who a caller is and what they may do, for the callers that
// the host cluster does not know: admins, peers and the server itself.
//
// Peers and the server are told apart by the Go type of their user.Info and never
// by name or group, since the host can vouch for a user of any name.
package auth

import (
	"context"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

const (
	// adminGroup is a plain group so that it survives a hop between replicas. Only
	// a standalone server honours it, and there no one else can assert it.
	adminGroup = "peer-apiserver:admins"
	peerGroup  = "peer-apiserver:peers"
)

type serverUser struct{ user.DefaultInfo }

type peerUser struct {
	user.DefaultInfo
	pki.Peer
}

func newPeerUser(peer pki.Peer) *peerUser {
	return &peerUser{Peer: peer, DefaultInfo: user.DefaultInfo{
		Name:   "peer-apiserver:peer:" + peer.Namespace + ":" + peer.Name,
		Groups: []string{peerGroup, user.AllAuthenticated},
	}}
}

func newAdminUser(name string) user.Info {
	return &user.DefaultInfo{Name: "peer-apiserver:admin:" + name, Groups: []string{adminGroup, user.AllAuthenticated}}
}

// IsServer tells whether a request came with this process's loopback credential.
func IsServer(ctx context.Context) bool {
	info, _ := request.UserFrom(ctx)
	_, ok := info.(*serverUser)
	return ok
}
