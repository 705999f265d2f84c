//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const highAvailabilityPage = "docs/high-availability.md"

func TestClusterGrowsFromAReleasedServerAndOutlivesIt(t *testing.T) {
	t.Parallel()
	s := framework.StartCluster(t, 1, framework.ServerOptions{Path: framework.Released(t, "peer-apiserver")})
	founder := s.Replicas[0]
	backend := framework.StartBackend(t, "web-1", framework.NewAddress(t))
	_, err := s.Peering.PeerEndpoints(namespace).Create(t.Context(), backend.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	binding := framework.NewBinding("web", "web")
	_, err = s.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	founder.Path = framework.Binary(t, "peer-apiserver")
	founder.Restart(t)
	s.AwaitWhole(t)
	if framework.Dial(framework.HostPort(founder.Address, founder.Port+1)) == nil {
		t.Error("a lone server listens for other members")
	}

	_, err = s.TryKubectl(t, "", "peering", "invite", "replica")
	expectRefusal(t, err, "default/web", `"proxy"`, "kubectl peering invite balancer")
	// The host has the name of a replica, as when one machine is both.
	host := framework.NewMachine(t, "both", framework.NewHost(t)).Run(t, s.Invite(t, "balancer", "--provider=edge"))
	s.Kubectl(t, "delete", "lbbinding", "web")
	binding.Spec.Provider = "edge"
	_, err = s.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	url := host.URL(int(binding.Spec.Ports[0].Port))
	host.Await(t, "traffic", func() error { return framework.Reaches(url, backend.Name) })
	agent := joinAgent(t, s, "db-1", "--lease-duration=3s")
	load, stayedReady := framework.StartHTTPLoad(t, 20, url), watchStaysReady(t, s, agent, host)

	printed := s.Invite(t, "replica", "--uses=2")
	second := framework.LaunchServer(t, framework.ServerOptions{Invitation: printed, Host: framework.NewHost(t)})
	third := framework.LaunchServer(t, framework.ServerOptions{Invitation: printed, Host: host.Host, Flags: []string{"--name=both"}})
	third.Name = "both"
	s.Add(t, second, third)
	expectPeers(t, s, backend.Name)
	awaitStatus(t, second.Client, "Can lose:  1 of 3", founder.Name, second.Name, "Leader, healthy", "Follower, healthy")
	for _, m := range []*framework.Machine{agent, host} {
		m.AwaitLog(t, "The server has new URLs", second.URL(), third.URL())
	}

	// The guide's step for kubectl: a balancer over the replicas.
	s.Apply(t, framework.CodeWith(t, highAvailabilityPage, "kind: LBBinding"))
	viaBalancer := framework.NewClient(t, framework.LoadConfig(t, founder.Kubeconfig))
	command := strings.Fields(framework.CodeWith(t, highAvailabilityPage, "kubectl config set-cluster"))
	viaBalancer.Kubectl(t, "config", "set-cluster", strings.TrimSpace(viaBalancer.Kubectl(t, "config", "view", "-o=jsonpath={.clusters[0].name}")),
		"--server=https://"+framework.HostPort(host.Host.Address, 9443), command[len(command)-1])
	framework.Eventually(t, "the balancer over the replicas", func() error { return s.HasReadyBackends(t.Context(), "peer-system", "peer-apiserver", 3) })

	founder.Kill(t)
	s.Forget(founder)
	awaitStatus(t, viaBalancer, "Can lose:  0 of 3", "Problem:   "+founder.Name, "Follower, unhealthy")
	framework.Leader(t, s.Replicas...)
	added := framework.StartBackend(t, "web-2", framework.NewAddress(t))
	_, err = s.Peering.PeerEndpoints(namespace).Create(t.Context(), added.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the new leader to add a backend", func() error { return s.HasReadyBackends(t.Context(), namespace, "web", 2) })
	framework.Consistently(t, 4*time.Second, "the agent's lease", func() error { return s.IsReady(t, agent) })

	// The dead machine is replaced.
	revoke(t, s, founder)
	awaitStatus(t, s.Client, "0 of 2; two replicas bear no loss")
	s.Grow(t, 1, framework.ServerOptions{})
	awaitStatus(t, s.Client, "Can lose:  1 of 3")
	expectPeers(t, s, backend.Name, added.Name)
	stayedReady()
	load.StopClean(t)
}

func TestClusterShrinksAndNoRemovedReplicaRuns(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	founder, second, third := s.Replicas[0], s.Replicas[1], s.Replicas[2]
	declare(t, founder, "before")
	_, err := s.TryKubectl(t, "", "peering", "revoke", "--role=replica", "nobody")
	expectRefusal(t, err, "no replica named nobody", third.Name)

	third.Kill(t)
	_, err = s.TryKubectl(t, "", "peering", "revoke", "--role=replica", second.Name)
	expectRefusal(t, err, "would cost the quorum", third.Name+" is not healthy")
	// It is removed while it is down, and still has its old token.
	revoke(t, s, third)
	third.Start(t)
	expectExit(t, third, "was removed from its cluster", "a new token")

	// The founder is removed while it runs and leads.
	if leader := s.LeaderOfBoth(t); leader != founder {
		t.Fatalf("%s leads", leader.Name)
	}
	revoke(t, s, founder)
	expectExit(t, founder, "was removed from its cluster")
	s.AwaitWhole(t)
	declare(t, second, "alone")
	_, err = s.TryKubectl(t, "", "peering", "revoke", "--role=replica", second.Name)
	expectRefusal(t, err, "is the only replica")
	framework.Eventually(t, "the URLs of the removed replicas to go", func() error { return second.ListsURLs(t, 1) })

	// With nobody to ask, it still knows, with its data and without.
	second.Stop(t)
	founder.Start(t)
	expectExit(t, founder, "was removed from its cluster")
	expectRefusal(t, runOn(founder, "recover"), "was removed")
	framework.Must(t, os.RemoveAll(filepath.Join(founder.DataDir, "etcd")))
	founder.Start(t)
	expectExit(t, founder, "was removed from its cluster")

	second.Start(t)
	s.AwaitWhole(t)
	rejoin(t, s, founder)
	rejoin(t, s, third)
	expectPeers(t, s, "before", "alone")

	// A member that has lost its data founds nothing either.
	founder.Kill(t)
	framework.Must(t, os.RemoveAll(filepath.Join(founder.DataDir, "etcd")))
	founder.Start(t)
	expectExit(t, founder, "will not found a second cluster", "kubectl peering revoke --role replica "+founder.Name)
	revoke(t, s, founder)
	rejoin(t, s, founder)
}

func TestClusterAJoinerThatDiesAsALearnerBlocksNobody(t *testing.T) {
	t.Parallel()
	s := start(t, 1)
	founder, printed := s.Replicas[0], s.Invite(t, "replica", "--uses=2")
	// The founder cannot reach it, so it stays a learner.
	station := framework.NewSegment(t).NewStation(t, "doomed")
	port := framework.FreePort()
	allow := station.DropInput(t, fmt.Sprint("tcp dport ", port+1))
	doomed := framework.LaunchServer(t, framework.ServerOptions{Invitation: printed, Host: station.Host, Port: port})
	awaitStatus(t, s.Client, "Learner, unhealthy", "Can lose:  0 of 1")
	doomed.Await(t, "its etcd", func() error { return framework.HasText(doomed.Log(), "Waiting for the other replicas") })
	doomed.Kill(t)
	declare(t, founder, "meanwhile")

	next := framework.LaunchServer(t, framework.ServerOptions{Invitation: printed, Host: framework.NewHost(t)})
	s.Add(t, next)
	framework.Must(t, framework.HasText(founder.Log(), "Dropped a replica that did not finish joining", "There are two replicas"))

	// Its own token still works, although both uses are taken.
	allow()
	doomed.Start(t)
	s.Add(t, doomed)
	expectPeers(t, s, "meanwhile")
}

func TestClusterAReplicaCatchesUpFromALeaderThatItHasNeverMet(t *testing.T) {
	t.Parallel()
	s := start(t, 3)
	absent := s.Replicas[2]
	absent.Kill(t)
	s.Forget(absent)
	newcomer := framework.LaunchServer(t, framework.ServerOptions{Invitation: s.Invite(t, "replica"), Host: framework.NewHost(t)})
	newcomer.Connect(t)
	s.Replicas = append(s.Replicas, newcomer)
	s.MoveEtcdLeader(t, newcomer)
	absent.Start(t)
	s.Add(t, absent)
}

func TestClusterRefusesAJoinerThatDoesNotFit(t *testing.T) {
	t.Parallel()
	s := start(t, 1)
	founder, printed := s.Replicas[0], s.Invite(t, "replica")
	other := framework.StartServer(t, framework.ServerOptions{})
	other.Stop(t)
	host, backup, clone := framework.NewHost(t), filepath.Join(framework.TempDir(t), "backup"), &framework.Server{Process: founder.Process, DataDir: framework.TempDir(t)}
	framework.Must(t, errors.Join(runOn(founder, "backup", backup), runOn(clone, "restore", backup)))
	for want, options := range map[string]framework.ServerOptions{
		"the --etcd-prefix of the others": {Flags: []string{"--etcd-prefix=/other"}},
		"has this name or address":        {Flags: []string{"--name=" + founder.Name}},
		"give the one on loopback":        {Address: framework.Loopback},
		"has data of its own":             {DataDir: clone.DataDir},
		"--encryption-provider-config":    {Flags: []string{"--encryption-provider-config=" + framework.WriteFile(t, "keys.yaml", "other keys")}},
		"belongs to another installation": {DataDir: other.DataDir},
		"so give it to peer-agent":        {Flags: []string{"--join=" + framework.TokenIn(s.Invite(t, "peer"))}},
	} {
		options.Invitation, options.Host = printed, host
		expectExit(t, framework.LaunchServer(t, options), want)
	}
	// None has taken the one use. This one does, and must not get a vote that it cannot cast.
	joiner := framework.LaunchServer(t, framework.ServerOptions{Invitation: printed, Host: host, Flags: []string{
		"--audit-log-path=-", "--audit-policy-file=" + filepath.Join(framework.TempDir(t), "not-copied.yaml"),
	}})
	expectExit(t, joiner, "not-copied.yaml")
	declare(t, founder, "with-a-quorum")
	joiner.RemoveFlag("--audit-policy-file")
	joiner.Start(t)
	s.Add(t, joiner)
	if secret := strings.Split(framework.TokenIn(printed), ".")[4]; strings.Contains(founder.Log()+joiner.Log(), secret) || strings.Contains(founder.Log()+joiner.Log(), "PRIVATE KEY") {
		t.Error("a log has a secret")
	}

	external := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t)})
	_, err := external.TryKubectl(t, "", "peering", "invite", "replica")
	expectRefusal(t, err, "only to a standalone server with the embedded etcd")
	awaitStatus(t, external.Client, "Can lose:  0, if the external etcd stays up", "External, healthy")
}
