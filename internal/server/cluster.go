package server

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
	"github.com/peer-apiserver/peer-apiserver/internal/server/joining"
	"github.com/peer-apiserver/peer-apiserver/internal/server/replicas"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// prepareMember comes before the CAs are opened, since a replica that joins is given them.
func (s *Server) prepareMember(ctx context.Context) (err error) {
	if s.config.EmbedsEtcd() {
		s.member, err = cluster.Prepare(ctx, s.config)
	}
	return err
}

// rehearseBeforeVoting tries the later steps that need files of this machine, which a join does not bring.
// A replica that exits once it has a vote costs the cluster its margin, or as the second its quorum.
func (s *Server) rehearseBeforeVoting(context.Context) error {
	if s.member == nil || !s.member.IsJoining() {
		return nil
	}
	if err := s.apiOptions.Audit.ApplyTo(&genericapiserver.Config{}); err != nil {
		return err
	}
	clusterName, err := datadir.ClusterName(s.config.DataDir)
	if err != nil || !s.config.ServesBindings() {
		return err
	}
	providers, err := providerconfig.Open(s.config.ProviderConfigs, s.providerEnvironment(clusterName))
	if err == nil {
		providers.Close()
	}
	return err
}

func (s *Server) startMember(ctx context.Context) error {
	if s.member == nil {
		return nil
	}
	cluster.RegisterMetrics(registerMetrics)
	s.onClose(s.member.Close)
	return s.member.Start(ctx)
}

// joinableCluster returns nil unless replicas can join this server.
func (s *Server) joinableCluster() *joining.Cluster {
	if s.member == nil || !s.config.Standalone {
		return nil
	}
	return &joining.Cluster{Member: s.member, DataDir: s.config.DataDir, Name: s.clusterName, Storage: s.config.StorageSettings, CheckBindings: s.checkNoLocalBalancers}
}

// checkNoLocalBalancers refuses replicas while a balancer runs in this server. It would move or go stale with the lead.
func (s *Server) checkNoLocalBalancers(ctx context.Context) error {
	if !s.config.ServesBindings() {
		return nil
	}
	bindings, err := s.loopback.PeeringV1alpha1().LBBindings(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("cannot list the bindings: %v", err) //nolint:errorlint // The list's status is not the caller's.
	}
	for _, binding := range bindings.Items {
		if p := s.providers.ByName[binding.Spec.Provider]; p != nil && p.RunsInServer() {
			return cluster.Refuse(`the binding %s/%s uses the provider %q, whose balancers run inside one server and cannot follow the lead to another replica; `+
				`run "kubectl peering invite balancer --provider edge", make each such binding again with "provider: edge", and delete the old ones`,
				binding.Namespace, binding.Name, binding.Spec.Provider)
		}
	}
	return nil
}

// describeReplicas answers within a few seconds, also without a quorum.
func (s *Server) describeReplicas(ctx context.Context) []peering.ServerReplica {
	seen := replicas.Observations{Records: s.replica.Records(), External: peering.ReplicaEtcd{Role: peering.EtcdRoleExternal, Healthy: true}}
	reading, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var err error
	if seen.Leader, err = election.LeaderAddress(reading, s.store.Control, s.store.Key("election")); err != nil && !errors.Is(err, election.ErrNoLeader) {
		seen.External.Healthy, seen.External.Message = false, "etcd does not answer: "+err.Error()
	}
	if s.member != nil {
		seen.Members = s.member.Survey(ctx)
	}
	return seen.Describe()
}

// lastSeenReplicas makes no request, and so names no leader.
func (s *Server) lastSeenReplicas() []peering.ServerReplica {
	seen := replicas.Observations{Records: s.replica.Records()}
	if s.member != nil {
		seen.Members = s.member.LastSurvey()
	}
	return seen.Describe()
}
