package server

import (
	"net/http"

	registry "k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/server/joining"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

// withJoining puts the calls to join and renew ahead of a handler chain.
func (s *Server) withJoining(chain http.Handler, resources map[string]registry.Storage) http.Handler {
	return joining.WithCalls(chain, joining.Config{
		CAs: s.credentials.CAs, Lifetime: s.config.MachineCertificateLifetime, ServerURLs: s.replica.JoinURLs.Complete,
		Invitations:      resources[options.Invitations].(registry.Getter),
		InvitationStatus: resources[options.Invitations+"/status"].(registry.Updater),
		Credentials:      resources[options.Credentials].(registry.StandardStorage),
		Peers:            resources[options.PeerEndpoints].(registry.Getter),
		Revocations:      s.revocations, Cluster: s.joinableCluster(),
		Behind: s.heartbeats.Behind, RegisterMetrics: registerMetrics,
	})
}
