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
func startEdge(t *testing.T, names []string, flags ...string) (edge, []*framework.Machine) {
	t.Helper()
	e := edge{startStandalone(t, 1, flags...)}
	hosts := e.join(t, e.inviteHosts(t, "edge"), names...)
	e.addPeer(t, "a")
	e.bind(t, "web", edgePort)
	e.awaitServedBy(t, hosts...)
	return e, hosts
}

// switchOffHost ends a balancer host's processes as a loss of power would.
func switchOffHost(t *testing.T, m *framework.Machine) {
	t.Helper()
	m.Kill(t)
	framework.Must(t, m.HAProxy().Signal(syscall.SIGKILL))
}

func TestJoinAHostIsAddedDrainedAndRemovedUnderTraffic(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	first, clients := hosts[0], e.startClients(t)
	conn, err := net.Dial("tcp", framework.HostPort(first.Host.Address, edgePort))
	framework.Must(t, err)
	defer conn.Close()

	t.Log("The only host stays in the status, and its drain waits for another.")
	e.Kubectl(t, "patch", "-n", systemNamespace, "peerendpoint", "lb-1", "--type=merge", "-p", `{"spec": {"drain": true}}`)
	e.AwaitCondition(t, first, v1alpha1.ConditionDrained, metav1.ConditionFalse, "another host")
	framework.Must(t, e.isServedBy(t, first))
	e.Kubectl(t, "peering", "undrain", "-n", systemNamespace, "lb-1")

	second := e.join(t, e.inviteHosts(t, "edge"), "lb-2")[0]
	e.awaitServedBy(t, first, second)
	e.awaitHosts(t, "lb-1=true lb-2=true")
	framework.Must(t, framework.HasText(e.Kubectl(t, "get", "lbproviders", "edge"), "2/2"))
	framework.Must(t, framework.HasText(e.Kubectl(t, "get", "lbproviders", "edge", "-o", "wide"), "lb-1", "lb-2"))

	t.Log("A restart of peer-balancer needs no token, and leaves the host in the status.")
	second.Stop(t)
	e.awaitHosts(t, "lb-1=true lb-2=false")
	framework.Must(t, framework.HasText(e.Kubectl(t, "get", "lbbinding", "web", "-o", "jsonpath={.status.ingress}"), second.Host.Address))
	second.RemoveFlag("--join")
	second.Start(t)
	e.awaitHosts(t, "lb-1=true lb-2=true")

	t.Log("A drained host follows changes, and its drain waits for its connection.")
	drain := framework.Start(t, e.KubectlCommand(t, "peering", "drain", "-n", systemNamespace, "lb-1"))
	e.awaitServedBy(t, second)
	e.addPeer(t, "b")
	e.awaitTraffic(t, first, "a", "b")
	e.AwaitCondition(t, first, v1alpha1.ConditionDrained, metav1.ConditionFalse, "connections through the binding default/web")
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
	framework.Eventually(t, "the second binding", func() error { return framework.Reaches(hosts[1].URL(edgePort+1), "a") })
	hosts[1].Host.Cut(t)
	e.Kubectl(t, "delete", "lbbinding", "old", "--wait=false")
	framework.Eventually(t, "the deletion to wait", func() error {
		return framework.HasText(e.Kubectl(t, "get", "lbbinding", "old", "-o", "yaml"), "host lb-2")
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
	revoked.AwaitLog(t, "was revoked", "new token", "remove the state directory")
	switchOffHost(t, revoked)
	revoked.Start(t)
	e.awaitTraffic(t, revoked, "a")
	e.awaitHosts(t, "lb-1=true")

	revoked.RestartWith(t, e.inviteHosts(t, "edge"))
	e.awaitServedBy(t, hosts...)
	e.awaitTraffic(t, revoked, "a", "b")
}

func TestJoinAHostServesOneProvider(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	host := hosts[0]
	host.RestartWith(t, e.inviteHosts(t, "other"))
	host.AwaitLog(t, "A host serves one provider", "revoke --role balancer lb-1")
	e.awaitHosts(t, "lb-1=true")

	e.Kubectl(t, "peering", "revoke", "--role", "balancer", "lb-1")
	e.awaitHosts(t, "")
	framework.Eventually(t, "the binding to have no host", func() error {
		status := e.Kubectl(t, "get", "lbbinding", "web", "-o", "jsonpath={.status}")
		if strings.Contains(status, host.Host.Address) {
			return errors.New(status)
		}
		return framework.HasText(status, v1alpha1.ReasonNoHosts)
	})
	host.RestartWith(t, e.inviteHosts(t, "other"))
	e.AwaitReady(t, host)
	if framework.Dial(framework.HostPort(host.Host.Address, edgePort)) == nil {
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
	load := framework.StartHTTPLoad(t, 20, host.URL(edgePort))

	host.RestartWith(t, rebuilt.inviteHosts(t, "edge"))
	host.AwaitLog(t, "another installation", "machine.json")
	host.Stop(t)
	framework.Must(t, os.Remove(stateFile(host)))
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
	framework.Must(t, os.Remove(stateFile(host)))
	host.SetFlags("--join=" + framework.TokenIn(other.inviteHosts(t, "other")))
	host.Start(t)
	other.AwaitReady(t, host)
	framework.Must(t, framework.Reaches(host.URL(edgePort), "a"))
}

func TestJoinAClonedHostReportsTheClashAndNothingFlaps(t *testing.T) {
	t.Parallel()
	e, hosts := startEdge(t, []string{"lb-1"})
	first, clients := hosts[0], e.startClients(t)
	before := e.recordOf(t, first)

	clone := newMachine(t, "lb-1")
	framework.Must(t, os.Mkdir(filepath.Join(clone.StateDir, "haproxy"), 0o700))
	for _, name := range []string{"machine.json", "host.json", "term", "haproxy/state.json"} {
		content, err := os.ReadFile(filepath.Join(first.StateDir, name))
		framework.Must(t, errors.Join(err, os.WriteFile(filepath.Join(clone.StateDir, name), content, 0o600)))
	}
	clone.Run(t, e.inviteHosts(t, "edge")).AwaitLog(t, "on another network", "a clone")

	t.Log("In the subnet of the first, the clone gets as far as the lease.")
	clone.Host.IP(t, "address del "+clone.Host.Address+"/30 dev eth0")
	clone.Host.IP(t, "address add "+clone.Host.Address+"/24 dev eth0")
	clone.Host.IP(t, "route replace default via "+netip.MustParseAddr(clone.Host.Address).Prev().String())
	clone.AwaitLog(t, "Name clash", "the machine at "+first.Host.Address)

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
	host, server, clients := hosts[0], e.Replicas[0], e.startClients(t)
	framework.Consistently(t, lifetime+time.Second, "the host and its binding", func() error {
		return errors.Join(e.IsReady(t, host), e.isServedBy(t, host))
	})
	clients.StopClean(t)

	t.Log("A new leader accepts the renewed certificate.")
	server.Restart(t)
	server.WaitReady(t)
	e.addPeer(t, "b")
	e.awaitTraffic(t, host, "a", "b")
	// A host serves a change before it has saved it. Status follows the host's answer, which comes after both.
	framework.Eventually(t, "both backends in status", func() error {
		binding, err := e.Peering.LBBindings(namespace).Get(t.Context(), "web", metav1.GetOptions{})
		if err == nil && binding.Status.Backends.Ready != 2 {
			err = fmt.Errorf("it has %+v", *binding.Status.Backends)
		}
		return err
	})

	switchOffHost(t, host)
	time.Sleep(lifetime)
	host.Host.IP(t, "route add unreachable "+server.Address)
	host.Start(t)
	e.awaitTraffic(t, host, "a", "b")
	host.AwaitLog(t, "Renewing the certificate before using it", "Cannot renew")

	host.Host.IP(t, "route del unreachable "+server.Address)
	e.awaitHosts(t, "lb-1=true")
	e.awaitServedBy(t, host)
}

func TestJoinAHostFollowsItsAddressAndReportsItsDataPlane(t *testing.T) {
	t.Parallel()
	e, host := edge{startStandalone(t, 1)}, newMachine(t, "lb-1")
	(*framework.Host)(nil).IP(t, "route add 192.0.2.240/29 via "+host.Host.Address)
	useAddress := func(address string) {
		host.Host.IP(t, "address add "+address+"/29 dev eth0")
		host.Host.IP(t, "route replace "+e.Replicas[0].Address+" dev eth0 src "+address)
	}
	useAddress("192.0.2.241")
	t.Log("The kernel sends from a floating address, which the host passes over.")
	host.Host.IP(t, "address add 192.0.2.246/32 dev eth0")
	host.Host.IP(t, "route replace "+e.Replicas[0].Address+" dev eth0 src 192.0.2.246")
	binary := filepath.Join(framework.TempDir(t), "haproxy")
	install := func() { framework.Must(t, os.Symlink(framework.Tool(t, "haproxy", ""), binary)) }
	install()
	host.Run(t, e.inviteHosts(t, "edge"), "--haproxy-binary="+binary)
	e.AwaitReady(t, host)
	e.addPeer(t, "a")
	e.bind(t, "web", edgePort)
	framework.Eventually(t, "the first address", func() error { return e.servesAt(t, "192.0.2.241") })

	t.Log("It moves even while it cannot save the new address: a mount point cannot be replaced.")
	record := filepath.Join(host.StateDir, "host.json")
	framework.Must(t, syscall.Mount(record, record, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount(record, syscall.MNT_DETACH) })
	host.Freeze(t)
	host.Host.IP(t, "address del 192.0.2.241/29 dev eth0")
	useAddress("192.0.2.242")
	host.Resume(t)
	framework.Eventually(t, "the second address", func() error {
		return framework.Reaches("http://"+framework.HostPort("192.0.2.242", edgePort), "a")
	})
	framework.Must(t, syscall.Unmount(record, syscall.MNT_DETACH))
	framework.Eventually(t, "the binding's status", func() error { return e.servesAt(t, "192.0.2.242") })

	framework.Must(t, errors.Join(os.Remove(binary), host.HAProxy().Signal(syscall.SIGKILL)))
	e.AwaitCondition(t, host, v1alpha1.ConditionReady, metav1.ConditionFalse, "HAProxy cannot be started")
	install()
	e.awaitHosts(t, "lb-1=true")
}

func TestJoinAHostWithARefusedTokenEndsAndStartsNothing(t *testing.T) {
	t.Parallel()
	e := edge{startStandalone(t, 1)}
	printed := e.inviteHosts(t, "edge")
	e.Kubectl(t, "delete", "invitations", "-n", systemNamespace, "--all")
	host := newMachine(t, "lb-1").Run(t, printed)
	if code := host.Wait(t); code != 64 || host.HAProxy().Master() != 0 {
		t.Errorf("it exited with %d, and HAProxy's process ID is %d", code, host.HAProxy().Master())
	}
	host.AwaitLog(t, `cannot join as "lb-1"`)
}
