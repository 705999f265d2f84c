//go:build e2e

package fault

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// A leader of etcd that resumes after a freeze can revoke the leases that ran out on its own clock, before it
// learns that it was replaced. Whether it does is a race, so here a member is frozen and the test revokes.
func TestFaultALeaseThatAReturningEtcdMemberRevokesDoesNotExpire(t *testing.T) {
	t.Parallel()
	t.Run("embedded", func(t *testing.T) {
		site := framework.StartCluster(t, 3, framework.ServerOptions{})
		leader := site.LeaderOfBoth(t)
		others := slices.DeleteFunc(slices.Clone(site.Replicas), func(r *framework.Server) bool { return r == leader })
		others[0].Freeze(t)
		framework.Eventually(t, "the member to be missed", func() error {
			if leader.Metric(t, "peer_apiserver_etcd_voters") != 3 || leader.Metric(t, "peer_apiserver_etcd_healthy_voters") != 2 {
				return errors.New("it is not")
			}
			return nil
		})
		revokeUnderALivingPeer(t, leader, framework.EmbeddedEtcd(t, leader))
	})
	t.Run("external", func(t *testing.T) {
		c := &cluster{machines: map[part][]*machine{}}
		c.startEtcd(t)
		server := framework.StartServer(t, framework.ServerOptions{Etcd: c.etcd})
		leader := c.etcdLeader(t)
		c.store.SetEndpoints(c.etcd.URLs()[leader])
		c.etcd.Members[(leader+1)%3].Freeze(t)
		server.Await(t, "the member to be missed", func() error { return framework.HasText(server.Log(), "Avoiding an etcd member") })
		revokeUnderALivingPeer(t, server, c.store)
	})
}

func revokeUnderALivingPeer(t *testing.T, server *framework.Server, store *clientv3.Client) {
	const name, lease = "plain", 6 * time.Second
	command := framework.StartBackend(t, name, framework.Loopback).AgentCommand(t, name, []*framework.Server{server}, "--probe=none", fmt.Sprint("--lease-duration=", lease))
	command.Path = framework.Released(t, "peer-agent")
	framework.Start(t, command)
	stayedReady := watchStaysReady(t, server, name)
	peer, err := server.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{})
	framework.Must(t, err)
	// Four renewals outlast the grace that a new leader gives every lease.
	for range 4 {
		var keys *clientv3.GetResponse
		framework.Eventually(t, "the peer's lease", func() error {
			if keys, err = store.Get(t.Context(), fmt.Sprintf("/peer-apiserver/leases/%s/", peer.UID), clientv3.WithPrefix()); err == nil && keys.Count == 0 {
				return errors.New("it has none")
			}
			return err
		})
		_, err = store.Revoke(t.Context(), clientv3.LeaseID(keys.Kvs[0].Lease))
		framework.Must(t, err)
	}
	framework.Consistently(t, lease/2, "the peer to be Ready", func() error {
		_, err := hasReason(t.Context(), server, name, v1alpha1.ReasonReady)
		return err
	})
	stayedReady()
}
