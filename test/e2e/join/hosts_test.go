//go:build e2e

package join_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startEdge starts a site whose binding web leads through the named hosts to the peer a.
func startEdge(t *testing.T, names []string, flags ...string) (edge, []*machine) {
	t.Helper()
	e := edge{startStandalone(t, 1, flags...)}
	hosts := e.join(t, e.inviteHosts(t, "edge"), names...)
	e.addPeer(t, "a")
	e.bind(t, "web", edgePort)
	e.awaitServedBy(t, hosts...)
	return e, hosts
}

func (m *machine) haproxy() framework.HAProxy {
	return framework.HAProxy(filepath.Join(m.stateDir, "haproxy"))
}

// switchOffHost ends a balancer host's processes as a loss of power would.
func switchOffHost(t *testing.T, m *machine) {
	t.Helper()
	m.Kill(t)
	framework.Must(t, m.haproxy().Signal(syscall.SIGKILL))
}

// runIP runs ip in a machine's network namespace, or with a nil host in that of the tests.
func runIP(t *testing.T, host *framework.Host, args string) {
	t.Helper()
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "ip", ""), Args: strings.Fields(args), Host: host}, "")
	framework.Must(t, err)
}

func TestJoinAHostIsAddedDrainedAndRemovedUnderTraffic(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	first, clients := hosts[0], e.startClients(t)
	conn, err := net.Dial("tcp", framework.HostPort(first.host.Address, edgePort))
	framework.Must(t, err)
	defer conn.Close()

	t.Log("The only host stays in the status, and its drain waits for another.")
	e.Kubectl(t, "patch", "-n", systemNamespace, "peerendpoint", "lb-1", "--type=merge", "-p", `{"spec": {"drain": true}}`)
	e.awaitCondition(t, first, v1alpha1.ConditionDrained, metav1.ConditionFalse, "another host")
	framework.Must(t, e.isServedBy(t, first))
	e.Kubectl(t, "peering", "undrain", "-n", systemNamespace, "lb-1")

	second := e.join(t, e.inviteHosts(t, "edge"), "lb-2")[0]
	e.awaitServedBy(t, first, second)
	e.awaitHosts(t, "lb-1=true lb-2=true")
	framework.Must(t, hasText(e.Kubectl(t, "get", "lbproviders", "edge"), "2/2"))
	framework.Must(t, hasText(e.Kubectl(t, "get", "lbproviders", "edge", "-o", "wide"), "lb-1", "lb-2"))

	t.Log("A restart of peer-balancer needs no token, and leaves the host in the status.")
	second.Stop(t)
	e.awaitHosts(t, "lb-1=true lb-2=false")
	framework.Must(t, hasText(e.Kubectl(t, "get", "lbbinding", "web", "-o", "jsonpath={.status.ingress}"), second.host.Address))
	second.RemoveFlag("--join")
	second.Start(t)
	e.awaitHosts(t, "lb-1=true lb-2=true")

	t.Log("A drained host follows changes, and its drain waits for its connection.")
	drain := framework.Start(t, e.KubectlCommand(t, "peering", "drain", "-n", systemNamespace, "lb-1"))
	e.awaitServedBy(t, second)
	e.addPeer(t, "b")
	e.awaitTraffic(t, first, "a", "b")
	e.awaitCondition(t, first, v1alpha1.ConditionDrained, metav1.ConditionFalse, "connections through the binding default/web")
	framework.Must(t, conn.Close())
	if code := drain.Wait(t); code != 0 {
		t.Fatalf("drain exited with %d", code)
	}

	switchOffHost(t, first)
	framework.Consistently(t, 2*time.Second, "the binding with a drained host switched off", func() error { return e.isServedBy(t, second) })
	e.Kubectl(t, "peering", "revoke", "--role", "balancer", "lb-1")
	e.awaitHosts(t, "lb-2=true")
	framework.Must(t, e.isServedBy(t, second))
	clients.StopClean(t)
}

func TestJoinAHostThatIsGoneHoldsUpNoDeletionOnceRevoked(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1", "lb-2"})
	e.bind(t, "old", edgePort+1)
	framework.Eventually(t, "the second binding", func() error { return framework.Reaches(hosts[1].url(edgePort+1), "a") })
	hosts[1].host.Cut(t)
	e.Kubectl(t, "delete", "lbbinding", "old", "--wait=false")
	framework.Eventually(t, "the deletion to wait", func() error {
		return hasText(e.Kubectl(t, "get", "lbbinding", "old", "-o", "yaml"), "host lb-2")
	})

	e.Kubectl(t, "peering", "revoke", "--role", "balancer", "lb-2")
	framework.Eventually(t, "the deletion", func() error { return e.isGone(t, "old") })
	e.awaitServedBy(t, hosts[0])
}

func TestJoinARevokedHostIsOutUntilItIsInvitedAgain(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1", "lb-2"})
	revoked := hosts[1]
	e.Kubectl(t, "peering", "revoke", "--role", "balancer", "lb-2")
	framework.Within(t, 2*time.Second, "the host to be out", func() error { return e.isServedBy(t, hosts[0]) })
	e.addPeer(t, "b")
	e.awaitTraffic(t, hosts[0], "a", "b")

	t.Log("It serves what it had, also after a reboot.")
	revoked.awaitLog(t, "was revoked", "new token", "remove the state directory")
	switchOffHost(t, revoked)
	revoked.Start(t)
	e.awaitTraffic(t, revoked, "a")
	e.awaitHosts(t, "lb-1=true")

	revoked.restartWith(t, e.inviteHosts(t, "edge"))
	e.awaitServedBy(t, hosts...)
	e.awaitTraffic(t, revoked, "a", "b")
}

func TestJoinAHostServesOneProvider(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	host := hosts[0]
	host.restartWith(t, e.inviteHosts(t, "other"))
	host.awaitLog(t, "A host serves one provider", "revoke --role balancer lb-1")
	e.awaitHosts(t, "lb-1=true")

	e.Kubectl(t, "peering", "revoke", "--role", "balancer", "lb-1")
	e.awaitHosts(t, "")
	framework.Eventually(t, "the binding to have no host", func() error {
		status := e.Kubectl(t, "get", "lbbinding", "web", "-o", "jsonpath={.status}")
		if strings.Contains(status, host.host.Address) {
			return errors.New(status)
		}
		return hasText(status, v1alpha1.ReasonNoHosts)
	})
	host.restartWith(t, e.inviteHosts(t, "other"))
	e.awaitReady(t, host)
	if framework.Dial(framework.HostPort(host.host.Address, edgePort)) == nil {
		t.Error("the host still runs a balancer of the provider that it has left")
	}
	e.Kubectl(t, "delete", "lbbinding", "web")
}

func TestJoinARebuiltInstallationAdoptsAHostsBalancers(t *testing.T) {
	t.Parallel()
	// It has the lower term, since it starts first.
	rebuilt := edge{startStandalone(t, 1, "--cluster-name=site")}
	_, hosts := startEdge(t, []string{"lb-1"}, "--cluster-name=site")
	host := hosts[0]
	load := framework.StartHTTPLoad(t, 20, host.url(edgePort))

	host.restartWith(t, rebuilt.inviteHosts(t, "edge"))
	host.awaitLog(t, "another installation", "machine.json")
	host.Stop(t)
	framework.Must(t, os.Remove(host.stateFile()))
	host.Start(t)
	rebuilt.awaitHosts(t, "lb-1=true")
	rebuilt.addPeer(t, "b")
	rebuilt.bind(t, "web", edgePort)
	rebuilt.awaitTraffic(t, host, "b")
	load.StopClean(t)
}

func TestJoinAnotherInstallationRemovesNoBalancer(t *testing.T) {
	t.Parallel()
	other := edge{startStandalone(t, 1)}
	_, hosts := startEdge(t, []string{"lb-1"})
	host := hosts[0]
	host.Stop(t)
	framework.Must(t, os.Remove(host.stateFile()))
	host.SetFlags("--join=" + tokenIn(other.inviteHosts(t, "other")))
	host.Start(t)
	other.awaitReady(t, host)
	framework.Must(t, framework.Reaches(host.url(edgePort), "a"))
}

func TestJoinAClonedHostReportsTheClashAndNothingFlaps(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	first, clients := hosts[0], e.startClients(t)
	before := e.recordOf(t, first)

	clone := newMachine(t, "lb-1")
	framework.Must(t, os.Mkdir(filepath.Join(clone.stateDir, "haproxy"), 0o700))
	for _, name := range []string{"machine.json", "host.json", "term", "haproxy/state.json"} {
		content, err := os.ReadFile(filepath.Join(first.stateDir, name))
		framework.Must(t, errors.Join(err, os.WriteFile(filepath.Join(clone.stateDir, name), content, 0o600)))
	}
	clone.run(t, e.inviteHosts(t, "edge")).awaitLog(t, "on another network", "a clone")

	t.Log("In the subnet of the first, the clone gets as far as the lease.")
	runIP(t, clone.host, "address del "+clone.host.Address+"/30 dev eth0")
	runIP(t, clone.host, "address add "+clone.host.Address+"/24 dev eth0")
	runIP(t, clone.host, "route replace default via "+netip.MustParseAddr(clone.host.Address).Prev().String())
	clone.awaitLog(t, "Name clash", "the machine at "+first.host.Address)

	first.Restart(t)
	e.addPeer(t, "b")
	e.awaitTraffic(t, first, "a", "b")
	e.awaitServedBy(t, first)
	// Any other address would have raised the generation.
	if now := e.recordOf(t, first); now.Generation != before.Generation {
		t.Errorf("the host went from %+v to %+v", before.Spec, now.Spec)
	}
	clients.StopClean(t)

	t.Log("Once the first has gone, the clone is only a host whose address has changed.")
	first.Stop(t)
	e.awaitServedBy(t, clone)
	e.awaitTraffic(t, clone, "a", "b")
}

func TestJoinAHostRenewsUnderTrafficAndRebootsWithNoServer(t *testing.T) {
	t.Parallel()
	const lifetime = 6 * time.Second
	e, hosts := startEdge(t, []string{"lb-1"}, fmt.Sprint("--machine-certificate-lifetime=", lifetime))
	host, server, clients := hosts[0], e.replicas[0], e.startClients(t)
	framework.Consistently(t, lifetime+time.Second, "the host and its binding", func() error {
		return errors.Join(e.isReady(t, host), e.isServedBy(t, host))
	})
	clients.StopClean(t)

	t.Log("A new leader accepts the renewed certificate.")
	server.Restart(t)
	server.WaitReady(t)
	e.addPeer(t, "b")
	e.awaitTraffic(t, host, "a", "b")

	switchOffHost(t, host)
	time.Sleep(lifetime)
	runIP(t, host.host, "route add unreachable "+server.Address)
	host.Start(t)
	e.awaitTraffic(t, host, "a", "b")
	host.awaitLog(t, "Renewing the certificate before using it", "Cannot renew")

	runIP(t, host.host, "route del unreachable "+server.Address)
	e.awaitHosts(t, "lb-1=true")
	e.awaitServedBy(t, host)
}

func TestJoinAHostFollowsItsAddressAndReportsItsDataPlane(t *testing.T) {
	t.Parallel()
	e, host := edge{startStandalone(t, 1)}, newMachine(t, "lb-1")
	runIP(t, nil, "route add 192.0.2.240/29 via "+host.host.Address)
	useAddress := func(address string) {
		runIP(t, host.host, "address add "+address+"/29 dev eth0")
		runIP(t, host.host, "route replace "+e.replicas[0].Address+" dev eth0 src "+address)
	}
	useAddress("192.0.2.241")
	t.Log("The kernel sends from a floating address, which the host passes over.")
	runIP(t, host.host, "address add 192.0.2.246/32 dev eth0")
	runIP(t, host.host, "route replace "+e.replicas[0].Address+" dev eth0 src 192.0.2.246")
	binary := filepath.Join(framework.TempDir(t), "haproxy")
	install := func() { framework.Must(t, os.Symlink(framework.Tool(t, "haproxy", ""), binary)) }
	install()
	host.run(t, e.inviteHosts(t, "edge"), "--haproxy-binary="+binary)
	e.awaitReady(t, host)
	e.addPeer(t, "a")
	e.bind(t, "web", edgePort)
	framework.Eventually(t, "the first address", func() error { return e.servesAt(t, "192.0.2.241") })

	t.Log("It moves even while it cannot save the new address: a mount point cannot be replaced.")
	record := filepath.Join(host.stateDir, "host.json")
	framework.Must(t, syscall.Mount(record, record, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount(record, syscall.MNT_DETACH) })
	host.Freeze(t)
	runIP(t, host.host, "address del 192.0.2.241/29 dev eth0")
	useAddress("192.0.2.242")
	host.Resume(t)
	framework.Eventually(t, "the second address", func() error {
		return framework.Reaches("http://"+framework.HostPort("192.0.2.242", edgePort), "a")
	})
	framework.Must(t, syscall.Unmount(record, syscall.MNT_DETACH))
	framework.Eventually(t, "the binding's status", func() error { return e.servesAt(t, "192.0.2.242") })

	framework.Must(t, errors.Join(os.Remove(binary), host.haproxy().Signal(syscall.SIGKILL)))
	e.awaitCondition(t, host, v1alpha1.ConditionReady, metav1.ConditionFalse, "HAProxy cannot be started")
	install()
	e.awaitHosts(t, "lb-1=true")
}

func TestJoinAHostWithARefusedTokenEndsAndStartsNothing(t *testing.T) {
	t.Parallel()
	e := edge{startStandalone(t, 1)}
	printed := e.inviteHosts(t, "edge")
	e.Kubectl(t, "delete", "invitations", "-n", systemNamespace, "--all")
	host := newMachine(t, "lb-1").run(t, printed)
	if code := host.Wait(t); code != 64 || host.haproxy().Master() != 0 {
		t.Errorf("it exited with %d, and HAProxy's process ID is %d", code, host.haproxy().Master())
	}
	host.awaitLog(t, `cannot join as "lb-1"`)
}
