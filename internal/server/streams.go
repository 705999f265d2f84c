package server

import (
	"context"
	"slices"
	"strings"

	registry "k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/gate"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/internal/server/replicas"
	"github.com/peer-apiserver/peer-apiserver/internal/server/storage"
	"github.com/peer-apiserver/peer-apiserver/internal/server/streams"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// streamsLevel is the first API level whose leader gives a lost replica's peers time to move.
const streamsLevel apilevel.Level = 2

// newStreams needs the authenticator and the authorizer in config.
func (s *Server) newStreams(config *genericapiserver.Config, resources map[string]registry.Storage, certificates *auth.Certificates) *streams.Hub {
	hub := streams.Config{
		Peers:      resources[options.PeerEndpoints].(registry.Getter),
		Heartbeats: resources[options.PeerEndpoints+"/lease"].(streams.Heartbeats),
		Leases:     s.store.Leases, Keys: lease.NewStreamKeys(s.store.Control, s.store.Key(storage.LeasesKey)),
		Authenticator: config.Authentication.Authenticator, Authorizer: config.Authorization.Authorizer, RegisterMetrics: registerMetrics,
		AfterRevoked: certificates.AfterRevoked, Overload: s.overloaded.Remaining,
	}
	if frontProxy := config.Authentication.RequestHeaderConfig; frontProxy != nil {
		hub.FrontProxyHeaders = frontProxy.UsernameHeaders.Value
	}
	movesPeers := func(override string) bool {
		return strings.HasPrefix(override, v1alpha1.GroupName+"/"+options.PeerEndpoints+"#")
	}
	if !slices.ContainsFunc(s.apiOptions.Etcd.EtcdServersOverrides, movesPeers) {
		hub.Changes = lease.NewChanges(s.store.Control, s.store.Key(v1alpha1.GroupName, options.PeerEndpoints))
	}
	return streams.New(hub)
}

func (s *Server) streamTasks() []func(context.Context) {
	return []func(context.Context){
		s.streams.Run, s.streams.Keys.Run,
		func(ctx context.Context) { s.streams.Keys.PublishOverload(ctx, s.overloaded.Raised) },
		func(ctx context.Context) {
			s.replica.WatchOthers(ctx, func(others []v1alpha1.PeerEndpoint) {
				s.replica.JoinURLs.SetOthers(others)
				s.streams.SetReplicas(gate.Below(streamsLevel, others), !slices.ContainsFunc(others, replicas.HoldsLease), s.replica.JoinURLs.Complete())
			})
		},
	}
}
