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
	// If there is a token or a plug-in too, the server may authenticate the agent by that instead.
	if config.BearerToken != "" || config.BearerTokenFile != "" || config.ExecProvider != nil {
		return pki.Peer{}
	}
	data := config.CertData
	if len(data) == 0 {
		data, _ = os.ReadFile(config.CertFile) // rest.TransportFor reports an unreadable file.
	}
	chain, err := cert.ParseCertsPEM(data)
	if err != nil {
		return pki.Peer{}
	}
	peer, _ := pki.PeerOf(chain[0]) // An admin's certificate names no peer.
	return peer
}
