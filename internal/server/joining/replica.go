package joining

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
)

// Cluster is what a replica joins.
type Cluster struct {
	Member  *cluster.Member
	DataDir string
	// Name is the cluster name.
	Name    string
	Storage func() (join.StorageSettings, error)
	// CheckBindings returns a cluster.RefusedError if a binding needs the server to stay alone.
	CheckBindings func(context.Context) error
}

// joinReplica takes a use like any other join, and then adds the replica to etcd. A retry costs no
// use, so a replica that is told to wait for another simply asks again.
func (s *service) joinReplica(ctx context.Context, t token, a *applicant, request join.ReplicaRequest) (*join.ReplicaGrant, error) {
	c, joiner := s.Cluster, datadir.Member{Name: a.Name, PeerURL: request.PeerURL}
	if c == nil {
		return nil, refuse(metav1.StatusReasonInvalid, "this server is not standalone or has an external etcd, so no replica can join it")
	}
	switch own, err := c.Storage(); {
	case err != nil:
		return nil, err
	case request.Storage.EtcdPrefix != own.EtcdPrefix:
		return nil, refuse(metav1.StatusReasonInvalid, "give this replica the --etcd-prefix of the others, which is %s", own.EtcdPrefix)
	case request.Storage.EncryptionHash != own.EncryptionHash:
		return nil, refuse(metav1.StatusReasonInvalid, "give all replicas a copy of the same --encryption-provider-config file, or none")
	}
	if err := errors.Join(c.CheckBindings(ctx), c.Member.CheckJoiner(ctx, joiner)); err != nil {
		return nil, finalIfRefused(err)
	}
	cas, err := pki.Export(datadir.PKI(c.DataDir))
	if err != nil {
		return nil, err
	}
	a.Name = join.ReplicaPrefix + a.Name
	if _, err := s.apply(ctx, t, a); err != nil {
		return nil, err
	}
	peerURLs, err := c.Member.Admit(ctx, joiner)
	if err != nil {
		return nil, finalIfRefused(err)
	}
	return &join.ReplicaGrant{CAs: cas, ClusterName: c.Name, PeerURLs: peerURLs}, nil
}

func finalIfRefused(err error) error {
	if refusal, ok := errors.AsType[cluster.RefusedError](err); ok {
		return refuse(metav1.StatusReasonInvalid, "%v", refusal)
	}
	return err
}
