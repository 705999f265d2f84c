//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestClusterRollingRestartAndPowerCut(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	stayedReady := watchStaysReady(t, s, joinAgent(t, s, "db-1", "--lease-duration=3s"))
	var written []string
	write := func(at *framework.Server) {
		t.Helper()
		written = append(written, fmt.Sprint("peer-", len(written)))
		declare(t, at, written[len(written)-1])
	}
	for i, replica := range s.Replicas {
		if code := replica.Stop(t); code != 0 {
			t.Errorf("%s ended with code %d", replica.Name, code)
		}
		write(s.Replicas[(i+1)%3])
		replica.RemoveFlag("--join")
		replica.Start(t)
		s.AwaitWhole(t)
	}
	// A replica that starts must not end the term of the leader.
	leader := framework.Leader(t, s.Replicas...)
	terms := strings.Count(leader.Log(), `"Leading"`)
	for _, replica := range s.Replicas {
		if replica != leader {
			replica.Restart(t)
			s.AwaitWhole(t)
			break
		}
	}
	if !leader.Leads(t) || strings.Count(leader.Log(), `"Leading"`) != terms {
		t.Errorf("the start of another replica has deposed %s", leader.Name)
	}

	write(leader)
	for _, replica := range s.Replicas {
		replica.Signal(t, unix.SIGKILL)
	}
	for _, replica := range s.Replicas {
		replica.Wait(t)
	}
	// The first to come back waits for the others, and can be stopped meanwhile.
	first := s.Replicas[0]
	before := len(first.Log())
	first.Start(t)
	first.Await(t, "its log", func() error { return framework.HasText(first.Log()[before:], "Waiting for the other replicas") })
	first.Stop(t)
	for _, replica := range s.Replicas {
		replica.Start(t)
	}
	s.AwaitWhole(t)
	expectPeers(t, s, written...)
	stayedReady()
}

func TestClusterAFullDiskStopsOnlyItsReplica(t *testing.T) {
	t.Parallel()
	// The disk must fit the two 64 MB WAL files that etcd preallocates. The mount is in the tests' own mount namespace.
	disk := framework.TempDir(t)
	framework.Must(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=160m"))
	t.Cleanup(func() { _ = unix.Unmount(disk, unix.MNT_DETACH) })
	s := framework.StartCluster(t, 1, framework.ServerOptions{DataDir: filepath.Join(disk, "data")})
	s.Grow(t, 2, framework.ServerOptions{})
	full, sound := s.Replicas[0], s.Replicas[1]
	ballast := filepath.Join(disk, "ballast")
	if err := os.WriteFile(ballast, make([]byte, 64<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk: %v", err)
	}

	var acknowledged []string
	for i := 0; full.Running(); i++ {
		if i == 5000 {
			t.Fatal("the replica runs on with a full disk")
		}
		// The write that is under way when etcd's leader dies may fail.
		if name := fmt.Sprint("peer-", i); tryDeclare(t.Context(), sound, name, 20<<10) == nil {
			acknowledged = append(acknowledged, name)
		}
	}
	framework.Must(t, framework.HasText(full.Log(), "no space left on device"))
	awaitStatus(t, sound.Client, "Can lose:  0 of 3", "Problem:   "+full.Name, "Leader, healthy")
	declare(t, sound, "meanwhile")

	framework.Must(t, os.Remove(ballast))
	full.Start(t)
	s.AwaitWhole(t)
	expectPeers(t, s, append(acknowledged, "meanwhile")...)
}

func TestClusterFollowsAReplicaToItsNewAddress(t *testing.T) {
	t.Parallel()
	s, segment := start(t, 2), framework.NewSegment(t)
	station := segment.NewStation(t, "mover")
	mover := framework.LaunchServer(t, framework.ServerOptions{Invitation: s.Invite(t, "replica"), Host: station.Host})
	s.Add(t, mover)

	// A copy of a running replica is no move.
	clone := framework.TempDir(t)
	framework.Must(t, os.CopyFS(filepath.Join(clone, "pki"), os.DirFS(mover.PKI(""))))
	expectExit(t, framework.LaunchServer(t, framework.ServerOptions{DataDir: clone, Host: framework.NewHost(t)}), "is a copy of its data directory")

	move := func(to netip.Addr) {
		station.IP(t, "-4 address flush dev eth0")
		station.AddOwnAddress(t, netip.PrefixFrom(to, segment.Subnet4.Bits()))
		station.IP(t, "route replace default via "+segment.Gateway)
		mover.Address = to.String()
	}
	mover.Kill(t)
	declare(t, s.Replicas[0], "meanwhile")
	old := mover.Address
	move(segment.Spare4(0))
	mover.SetFlags("--bind-address=" + old)
	mover.Start(t)
	expectExit(t, mover, "give --bind-address the new one")
	mover.RemoveFlag("--bind-address")
	mover.Start(t)
	mover.Connect(t)
	s.AwaitWhole(t)
	expectPeers(t, s, "meanwhile")
	framework.Eventually(t, "the old URL to go", func() error { return s.Replicas[0].ListsURLs(t, 3) })

	// With nobody to tell, it says what to do.
	for _, replica := range s.Replicas {
		replica.Kill(t)
	}
	move(segment.Spare4(1))
	mover.Start(t)
	expectExit(t, mover, "address has changed", "give the machine its old address", "peer-apiserver recover")
	// One other is enough, although that has no quorum without it.
	s.Replicas[0].Start(t)
	mover.Start(t)
	mover.Connect(t)
	s.Replicas[1].Start(t)
	s.AwaitWhole(t)
}

func TestClusterReplacesItsReplicaCA(t *testing.T) {
	t.Parallel()
	s := start(t, 2)
	first, second := s.Replicas[0], s.Replicas[1]
	first.Kill(t)
	second.Kill(t)
	files := []string{"replica-ca.crt", "replica-ca.key"}
	for _, file := range files {
		framework.Must(t, os.Remove(first.PKI(file)))
	}
	first.Start(t)
	first.Await(t, "the new CA", func() error { return framework.HasText(first.Log(), "Waiting for the other replicas") })
	for _, file := range files {
		content, err := os.ReadFile(first.PKI(file))
		framework.Must(t, errors.Join(err, os.WriteFile(second.PKI(file), content, 0o600)))
	}
	second.Start(t)
	s.AwaitWhole(t)
}

func TestClusterNamesAReplicaThatDiffers(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	if status := s.Kubectl(t, "peering", "status"); strings.Contains(status, "Differs") {
		t.Fatalf("replicas that have just joined differ:\n%s", status)
	}
	_, err := s.TryKubectl(t, "", "apply", "--warnings-as-errors", "--dry-run=server", "-f", filepath.Join(framework.Root(t), "examples", "manifests", "web.yaml"))
	expectRefusal(t, err, "is not highly available")
	odd := s.Replicas[2]
	odd.Stop(t)
	framework.Must(t, os.Remove(odd.PKI("peer-ca.crt")))
	odd.SetFlags("--provider-config=" + framework.WriteFile(t, "providers.yaml",
		"apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\nproviders: [{name: other, proxy: {}}]\n"))
	odd.Start(t)
	s.AwaitWhole(t)
	viewer := framework.NewClient(t, framework.LoadConfig(t, s.Replicas[0].Issue(t, "viewer", "alice")))
	awaitStatus(t, viewer, "Differs:   "+odd.Name+", in peer-ca, provider-config\n")
	framework.Must(t, framework.HasText(viewer.Kubectl(t, "get", "serverreplicas"), "peer-ca,provider-config"))
	for _, replica := range s.Replicas {
		framework.Eventually(t, "the metrics of the alerts", func() error {
			got := [...]float64{
				replica.Metric(t, "peer_apiserver_replica_differs"), replica.Metric(t, "peer_apiserver_replica_differs", `replica="`+odd.Name+`"`),
				replica.Metric(t, "peer_apiserver_etcd_voters"), replica.Metric(t, "peer_apiserver_etcd_healthy_voters"),
			}
			if want := [...]float64{2, 2, 3, 3}; got != want {
				return fmt.Errorf("%s has %v, want %v", replica.Name, got, want)
			}
			return nil
		})
	}
}
