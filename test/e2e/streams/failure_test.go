//go:build e2e

package streams

import (
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var living = []string{"living-0", "living-1", "living-2"}

// expiryLimit is about twice the longest time that a dead peer should take to expire: 6 s for another replica
// to lead, and then its grace period.
const expiryLimit = 20 * time.Second

// watchUnchanged returns a check that the living peers have not been written since this call.
func watchUnchanged(t *testing.T, via *framework.Server) (check func(via *framework.Server)) {
	t.Helper()
	before := map[string]*v1alpha1.PeerEndpoint{}
	for _, name := range living {
		before[name] = awaitReason(t, via, name, v1alpha1.ReasonReady)
	}
	return func(via *framework.Server) {
		t.Helper()
		for _, name := range living {
			after := awaitReason(t, via, name, v1alpha1.ReasonReady)
			if diff := cmp.Diff(before[name], after); diff != "" {
				t.Errorf("%s was written:\n%s", name, diff)
			}
			before[name] = after
		}
	}
}

// expectExpiry waits for a dead peer. The leader has then judged the lapses of that failure, so it would have
// expired a living peer too.
func expectExpiry(t *testing.T, via *framework.Server, name string) (peer *v1alpha1.PeerEndpoint) {
	t.Helper()
	start := time.Now()
	framework.Within(t, expiryLimit, name+" to expire", func() (err error) {
		peer, err = hasReason(t.Context(), via, name, v1alpha1.ReasonLeaseExpired)
		return err
	})
	t.Logf("%s expired after %v", name, time.Since(start).Round(time.Millisecond))
	return peer
}

// awaitOnlyStreams waits until nothing but a stream keeps each peer alive.
func awaitOnlyStreams(t *testing.T, via *framework.Server, store *clientv3.Client, names ...string) {
	t.Helper()
	framework.Eventually(t, "the peers to be on streams", func() error {
		return via.HasLeaseKeys(t.Context(), store, framework.LeaseKeys{Stream: 1}, names...)
	})
}

// The agents know two replicas. The one that has their streams fails, and one more agent dies with it. A third
// replica leads, since a new leader's grace period would hide a slow move. In the last case it has stopped.
func TestStreamsMoveWhenTheirReplicaFails(t *testing.T) {
	t.Parallel()
	etcdHost := framework.NewHost(t)
	etcd := framework.StartEtcd(t, framework.EtcdOptions{Host: etcdHost})
	store := etcd.Client(t)
	leader := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	framework.Leader(t, leader)
	failing := framework.StartServer(t, framework.ServerOptions{Join: leader, Host: framework.NewHost(t)})
	other := framework.StartServer(t, framework.ServerOptions{Join: leader, Host: framework.NewHost(t)})
	framework.Exclusive(t)

	other.Stop(t)
	for _, name := range living {
		startAgent(t, name, failing, other)
	}
	awaitOnlyStreams(t, leader, store, living...)
	other.Start(t)
	other.WaitReady(t)
	checkUnchanged := watchUnchanged(t, leader)

	kill := func(s *framework.Server) func() { s.Kill(t); return func() { s.Start(t) } }
	for _, failure := range []struct {
		name   string
		leads  bool
		inject func(*framework.Server) (heal func())
	}{
		{name: "killed", inject: kill},
		{name: "frozen", inject: func(s *framework.Server) func() { s.Freeze(t); return func() { s.Resume(t) } }},
		{name: "stopped", inject: func(s *framework.Server) func() {
			if code := s.Stop(t); code != 0 {
				t.Errorf("%s exited with %d", s.Name, code)
			}
			return func() { s.Start(t) }
		}},
		{name: "cut-off-from-etcd", inject: func(s *framework.Server) func() { return s.Host.CutFrom(t, etcdHost) }},
		{name: "killed-leader", leads: true, inject: kill},
	} {
		if failure.leads {
			other.Stop(t)
			leader.Stop(t)
			framework.Leader(t, failing)
			other.Start(t)
			other.WaitReady(t)
		}
		name := "dead-with-" + failure.name
		mortal := startAgent(t, name, failing)
		awaitOnlyStreams(t, other, store, append(living, name)...)
		if failing.Streams(t) < 2 {
			t.Fatalf("no living peer has its stream at the replica that is to be %s", failure.name)
		}

		heal := failure.inject(failing)
		// The agent leaves a renewal or two behind, which a replica that comes back will find.
		time.Sleep(1500 * time.Millisecond)
		mortal.Kill(t)
		expired := expectExpiry(t, other, name)
		awaitOnlyStreams(t, other, store, living...)
		awaitStreams(t, len(living), other)
		checkUnchanged(other)

		heal()
		failing.WaitReady(t)
		awaitStreams(t, 0, failing)
		if diff := cmp.Diff(expired, awaitReason(t, other, name, v1alpha1.ReasonLeaseExpired)); diff != "" {
			t.Errorf("%s came back to life with its replica:\n%s", name, diff)
		}
		failing, other = other, failing
	}
	checkUnchanged(other)
}

func TestStreamsOutlastALoneServer(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	framework.Exclusive(t)
	for _, name := range living {
		startAgent(t, name, server)
	}
	awaitStreams(t, len(living), server)
	checkUnchanged := watchUnchanged(t, server)

	for i, failure := range []struct{ begin, end func(testing.TB) }{
		{server.Freeze, func(t testing.TB) {
			// This is longer than every lease that the server has in its own etcd, including the leader's.
			time.Sleep(7 * time.Second)
			server.Resume(t)
		}},
		{server.Kill, server.Start},
	} {
		name := fmt.Sprint("dead-", i)
		mortal := startAgent(t, name, server)
		awaitStreams(t, len(living)+1, server)
		awaitReason(t, server, name, v1alpha1.ReasonReady)

		failure.begin(t)
		mortal.Kill(t)
		failure.end(t)
		server.WaitReady(t)
		expectExpiry(t, server, name)
		awaitStreams(t, len(living), server)
		checkUnchanged(server)
	}
}
