//go:build e2e

package framework

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// StartCluster starts standalone replicas that share their embedded etcd, each on a Host of its own.
func StartCluster(t testing.TB, replicas int, options ServerOptions) *Site {
	t.Helper()
	first := options
	first.Host = NewHost(t)
	founder := StartServer(t, first)
	s := &Site{Client: founder.Client, Replicas: []*Server{founder}}
	if replicas > 1 {
		s.Grow(t, replicas-1, options)
	}
	return s
}

// Grow invites more replicas, starts them all at once on new Hosts, and waits until they have joined.
func (s *Site) Grow(t testing.TB, more int, options ServerOptions) {
	t.Helper()
	options.Invitation = s.Invite(t, "replica", "--uses", strconv.Itoa(more))
	var joiners []*Server
	for range more {
		options.Host = NewHost(t)
		joiners = append(joiners, LaunchServer(t, options))
	}
	s.Add(t, joiners...)
}

// Add waits until servers that were launched have joined, and adds them to Replicas.
func (s *Site) Add(t testing.TB, joiners ...*Server) {
	t.Helper()
	for _, joiner := range joiners {
		joiner.Connect(t)
	}
	s.Replicas = append(s.Replicas, joiners...)
	s.AwaitWhole(t)
}

// Forget takes a server out of Replicas. It does nothing to the server.
func (s *Site) Forget(gone *Server) {
	s.Replicas = slices.DeleteFunc(slices.Clone(s.Replicas), func(r *Server) bool { return r == gone })
	s.Client = s.Replicas[0].Client
}

// AwaitWhole waits until each of Replicas says that just those are the replicas, that all are ready, and that one leads.
func (s *Site) AwaitWhole(t testing.TB) {
	t.Helper()
	for _, asked := range s.Replicas {
		asked.Await(t, asked.Name+" to see all replicas ready", func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			list, err := asked.Peering.ServerReplicas().List(ctx, metav1.ListOptions{})
			if err != nil {
				return err
			}
			whole := len(list.Items) == len(s.Replicas) && slices.ContainsFunc(list.Items, func(r v1alpha1.ServerReplica) bool { return r.Status.Leader })
			for _, want := range s.Replicas {
				whole = whole && slices.ContainsFunc(list.Items, func(r v1alpha1.ServerReplica) bool {
					return r.Name == want.Name && r.Status.Ready && r.Status.Address == HostPort(want.Address, want.Port)
				})
			}
			if !whole {
				return fmt.Errorf("it sees %+v", list.Items)
			}
			return nil
		})
	}
}

// EmbeddedEtcd returns a client of the replicas' embedded etcds, with their sockets as its endpoints in the
// same order. It reconnects at once after a restart.
func EmbeddedEtcd(t testing.TB, replicas ...*Server) *clientv3.Client {
	t.Helper()
	const redial = 100 * time.Millisecond
	config := clientv3.Config{Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: redial, Multiplier: 1, MaxDelay: redial}, MinConnectTimeout: Timeout,
	})}}
	for _, replica := range replicas {
		config.Endpoints = append(config.Endpoints, "unix://"+filepath.Join(replica.DataDir, "run", "etcd.sock"))
	}
	client, err := clientv3.New(config)
	Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// LeaderOfBoth makes the replica that runs the control loops the leader of etcd too, and returns it.
func (s *Site) LeaderOfBoth(t testing.TB) *Server {
	t.Helper()
	leader := Leader(t, s.Replicas...)
	s.MoveEtcdLeader(t, leader)
	return leader
}

// MoveEtcdLeader makes one of Replicas the leader of etcd.
func (s *Site) MoveEtcdLeader(t testing.TB, leader *Server) {
	t.Helper()
	store := EmbeddedEtcd(t, s.Replicas...)
	Eventually(t, leader.Name+" to lead etcd", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		status, err := store.Status(ctx, store.Endpoints()[slices.Index(s.Replicas, leader)])
		if err != nil || status.Leader == status.Header.MemberId {
			return err
		}
		// Only the leader takes this call, and the client tries the members in turn.
		_, err = store.MoveLeader(ctx, status.Header.MemberId)
		return errors.Join(errors.New("another member leads"), err)
	})
}
