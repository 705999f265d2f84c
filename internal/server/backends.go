package server

import (
	"context"
	"net/http"

	"github.com/peer-apiserver/peer-apiserver/internal/server/backends"
	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
)

// withLeaderRouting forwards the requests for lbbindings/NAME/backends while this replica does not lead.
func (s *Server) withLeaderRouting(handler http.Handler) http.Handler {
	if !s.config.ServesBindings() {
		return handler
	}
	router := &backends.Router{
		Local: &s.backends, Address: s.config.PeerAddress(), Forward: s.replica.Proxy.Forward,
		LeaderAddress: func(ctx context.Context) (string, error) {
			return election.LeaderAddress(ctx, s.store.Control, s.store.Key("election"))
		},
	}
	return router.WrapHandler(handler)
}
