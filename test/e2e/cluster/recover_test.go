//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestClusterRecoversFromTheLossOfItsQuorum(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	lost, survivor := slices.Clone(s.Replicas[:2]), s.Replicas[2]
	agent := joinAgent(t, s, "db-1")
	declare(t, survivor, "kept")
	survivor.Stop(t)
	expectRefusal(t, runOn(survivor, "recover"), "is running at", "there must not be two clusters")
	survivor.Start(t)
	s.AwaitWhole(t)

	declare(t, survivor, "last")
	for _, replica := range lost {
		replica.Kill(t)
		s.Forget(replica)
	}
	awaitStatus(t, survivor.Client, "etcd has no quorum", "Problem:   "+lost[0].Name)
	_, err := survivor.TryKubectl(t, "", "peering", "status")
	expectRefusal(t, err, "peer-apiserver recover")
	framework.Must(t, runOn(survivor, "backup", filepath.Join(framework.TempDir(t), "without-quorum")))
	expectRefusal(t, runOn(survivor, "recover"), "stop the server first")
	survivor.Stop(t)
	framework.Must(t, runOn(survivor, "recover"))
	survivor.Start(t)
	s.AwaitWhole(t)
	expectPeers(t, s, "kept", "last")
	declare(t, survivor, "after")
	s.AwaitReady(t, agent)

	// The two were not lost after all, and would have a quorum between them.
	for _, replica := range lost {
		replica.Start(t)
	}
	for _, replica := range lost {
		expectExit(t, replica, "was removed from its cluster")
	}
	framework.Must(t, runOn(lost[0], "backup", filepath.Join(framework.TempDir(t), "of-the-old-cluster")))
	for _, replica := range lost {
		rejoin(t, s, replica)
	}
	expectPeers(t, s, "kept", "last", "after")
}

func TestClusterIsRestoredFromTheBackupOfAnyMember(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	old := slices.Clone(s.Replicas)
	declare(t, old[0], "saved")
	running, stopped := filepath.Join(framework.TempDir(t), "running"), filepath.Join(framework.TempDir(t), "stopped")
	framework.Must(t, runOn(old[1], "backup", running))
	declare(t, old[2], "later")
	old[2].Stop(t)
	framework.Must(t, runOn(old[2], "backup", stopped))
	expectRefusal(t, runOn(old[2], "restore", running), "stop all replicas first")
	// The backup has left the member as it was.
	old[2].Start(t)
	s.AwaitWhole(t)
	for _, replica := range old {
		replica.Kill(t)
	}

	elsewhere := &framework.Server{Process: old[0].Process, DataDir: framework.TempDir(t)}
	framework.Must(t, runOn(elsewhere, "restore", stopped))
	fresh := framework.StartCluster(t, 1, framework.ServerOptions{DataDir: elsewhere.DataDir})
	fresh.AwaitWhole(t)
	expectPeers(t, fresh, "saved", "later")
	fresh.Replicas[0].Kill(t)

	// An external etcd is restored on every member, so someone will try that here.
	framework.Must(t, errors.Join(runOn(old[0], "restore", running), runOn(old[2], "restore", running)))
	s.Replicas = old[:1:1]
	old[0].Start(t)
	s.AwaitWhole(t)
	old[2].Start(t)
	expectExit(t, old[2], old[0].Name+" was restored or recovered too")
	rejoin(t, s, old[1])
	// An empty machine with the name of an old replica finds that one's Credential in the backup.
	options := framework.ServerOptions{Invitation: s.Invite(t, "replica"), Host: old[2].Host, Port: old[2].Port}
	expectExit(t, framework.LaunchServer(t, options), "kubectl peering revoke --role replica "+old[2].Name)
	revoke(t, s, old[2])
	options.Invitation = s.Invite(t, "replica")
	s.Add(t, framework.LaunchServer(t, options))
	expectPeers(t, s, "saved")
	if _, err := old[1].Peering.PeerEndpoints(namespace).Get(t.Context(), "later", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		t.Errorf("a replica that has joined again has a peer from after the backup: %v", err)
	}
}

// timeOf returns when a replica first logged a message.
func timeOf(t *testing.T, replica *framework.Server, message string) (at time.Time) {
	t.Helper()
	replica.Await(t, replica.Name+" to log "+message, func() (err error) {
		for line := range strings.Lines(replica.Log()) {
			if strings.Contains(line, message) {
				at, err = time.Parse("0102 15:04:05.000000", line[1:21])
				return err
			}
		}
		return errors.New("it has not")
	})
	return at
}

func TestClusterDefragmentsOneMemberAtATime(t *testing.T) {
	t.Parallel()
	s := start(t, 3, "--etcd-compaction-interval=1s")
	framework.Exclusive(t)
	var agents []*framework.Machine
	for i, replica := range s.Replicas {
		agents = append(agents, joinAgent(t, s, fmt.Sprint("db-", i), "--lease-duration=2s", "--server="+replica.URL()))
	}
	const objects, padding = 180, 200 << 10
	for i := range objects {
		framework.Must(t, tryDeclare(t.Context(), s.Replicas[0], fmt.Sprint("big-", i), padding))
	}
	stayedReady := watchStaysReady(t, s, agents...)
	for i := range objects {
		framework.Must(t, s.Peering.PeerEndpoints(namespace).Delete(t.Context(), fmt.Sprint("big-", i), metav1.DeleteOptions{}))
	}

	var spans [][2]time.Time
	for _, replica := range s.Replicas {
		spans = append(spans, [2]time.Time{timeOf(t, replica, `"Defragmenting the embedded etcd" leadsEtcd=false`), timeOf(t, replica, "Defragmented the embedded etcd")})
	}
	slices.SortFunc(spans, func(a, b [2]time.Time) int { return a[0].Compare(b[0]) })
	if spans[1][0].Before(spans[0][1]) || spans[2][0].Before(spans[1][1]) {
		t.Errorf("two members were defragmented at once: %v", spans)
	}
	framework.Consistently(t, 4*time.Second, "the leases", func() error { return s.IsReady(t, agents[0]) })
	stayedReady()
}
