package server

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// loadRevocations comes before the server serves, so that it never accepts a revoked certificate. The
// list is followed until the server is closed, since it still serves after its tasks have stopped.
func (s *Server) loadRevocations(ctx context.Context) error {
	resource := peering.Resource("revocations")
	stored, err := s.genericConfig.RESTOptionsGetter.GetRESTOptions(resource, &peering.Revocation{})
	if err != nil {
		return err
	}
	if !slices.Equal(stored.StorageConfig.Transport.ServerList, s.apiOptions.Etcd.StorageConfig.Transport.ServerList) {
		return errors.New("--etcd-servers-overrides must not move revocations")
	}
	s.revocations = &revocation.List{}
	source := &revocation.Source{
		Client: s.store.Control, Prefix: s.store.Key(resource.Group, resource.Resource),
		Transformer: stored.StorageConfig.Transformer, List: s.revocations,
	}
	if err := retryAtStartup(ctx, source.Load); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var following sync.WaitGroup
	following.Go(func() { source.Follow(ctx) })
	s.onClose(func() {
		stop()
		following.Wait()
	})
	return nil
}
