package agent

import (
	"os"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// identityOf returns the peer that a kubeconfig's certificate was issued for. It is
// empty for any other credential.
func identityOf(config *rest.Config) pki.Peer {
	// With a second credential, the server may know the agent by that one.
	if config.BearerToken != "" || config.BearerTokenFile != "" || config.ExecProvider != nil {
		return pki.Peer{}
	}
	data := config.CertData
	if len(data) == 0 {
		data, _ = os.ReadFile(config.CertFile) // The transport reports a certificate that is of no use.
	}
	chain, err := cert.ParseCertsPEM(data)
	if err != nil {
		return pki.Peer{}
	}
	peer, _ := pki.PeerOf(chain[0]) // An admin's certificate names no peer.
	return peer
}
