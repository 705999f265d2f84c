//go:build e2e

package address_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// holderFault is something that makes a host lose its addresses, until it is mended.
type holderFault struct {
	name string
	// only names the data plane that it is for, if it is not for both.
	only string
	// detaches means that the host is off the network, so that it harms nobody by having an address.
	detaches bool
	inject   func(*testing.T, *webSite, *framework.EdgeHost) (mend func())
}

var holderFaults = []holderFault{
	{name: "machine lost", detaches: true, inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		h.PowerOff(t)
		return func() { h.PowerOn(t) }
	}},
	{name: "peer-balancer killed", inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		h.Kill(t)
		return func() { h.Start(t) }
	}},
	{name: "peer-balancer frozen", inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		h.Freeze(t)
		return func() { h.Resume(t) }
	}},
	{name: "HAProxy frozen", only: "haproxy", inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		framework.Must(t, h.HAProxy().Signal(syscall.SIGSTOP))
		// On a slow machine, peer-balancer may be in the middle of replacing it by then.
		return func() { _ = h.HAProxy().Signal(syscall.SIGCONT) }
	}},
	{name: "peer-balancer stopped", only: "proxy", inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		if code := h.Stop(t); code != 0 {
			t.Errorf("it exited with %d", code)
		}
		return func() { h.Start(t) }
	}},
	{name: "link down", detaches: true, inject: func(t *testing.T, _ *webSite, h *framework.EdgeHost) func() {
		return h.Station.Unplug(t)
	}},
	{name: "drained", inject: func(t *testing.T, w *webSite, h *framework.EdgeHost) func() {
		w.Kubectl(t, "peering", "drain", "-n", h.Namespace, h.Name)
		w.AwaitCondition(t, h.Machine, v1alpha1.ConditionDrained, metav1.ConditionTrue, "")
		for _, address := range w.addresses {
			if h.Station.Has(t, address) {
				t.Errorf("the drain is over, and %s still has %s", h.Name, address)
			}
		}
		return func() { w.Kubectl(t, "peering", "undrain", "-n", h.Namespace, h.Name) }
	}},
}

func TestAddressMovesWhenItsHolderFails(t *testing.T) {
	t.Parallel()
	for _, dataPlane := range []string{"haproxy", "proxy"} {
		for _, hosts := range []int{2, 3} {
			t.Run(fmt.Sprint(dataPlane, " on ", hosts, " hosts"), func(t *testing.T) {
				t.Parallel()
				w := startWebSite(t, framework.EdgeOptions{Hosts: hosts, DataPlane: dataPlane})
				for i, fault := range holderFaults {
					if fault.only == "" || fault.only == dataPlane {
						step(t, fault.name, func(t *testing.T) { w.survive(t, fault, w.Hosts[i%hosts]) })
					}
				}
			})
		}
	}
}

// survive checks that the other hosts take over from a holder with this fault, and that it takes nothing back.
func (w *webSite) survive(t *testing.T, fault holderFault, holder *framework.EdgeHost) {
	w.Gather(t, holder, w.addresses...)
	injected := time.Now()
	mend := fault.inject(t, w, holder)
	w.awaitServed(t, w.Others(holder)...)
	moved := time.Now()
	if !fault.detaches {
		w.expectNeverShared(t, injected)
	}
	w.awaitHoldersInStatus(t)

	mend()
	for _, address := range w.addresses {
		// This also waits until it runs again, since the server may never have missed it.
		holder.Await(t, "the old holder to stand by", func() error { return holdsByMetric(t, holder, address, 0) })
	}
	w.AwaitHealthy(t)
	w.expectQuiet(t, moved)
}

func TestAddressStaysThroughARestartWithHAProxy(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2})
	holder, standby := w.Hosts[0], w.Hosts[1]
	w.Gather(t, holder, w.addresses...)
	start, sessions, clients := time.Now(), w.startSessions(t), w.startClients(t)

	standby.Restart(t)
	holder.Stop(t)
	// This is longer than the systemd unit waits.
	w.expectQuiet(t, start)
	holder.Start(t)
	for _, address := range w.addresses {
		holder.Await(t, "the new process to hold "+address.String(), func() error { return holdsByMetric(t, holder, address, 1) })
	}
	w.AwaitHealthy(t)
	w.expectQuiet(t, start)
	sessions.StopClean(t)
	clients.StopClean(t)

	t.Log("The long lifetime of a clean exit does not outlast the restart.")
	for _, address := range w.addresses {
		framework.Must(t, framework.HasText(holder.Host.IP(t, fmt.Sprint("address show to ", address)), "valid_lft 1sec"))
	}
}

func TestAddressOfALoneHostOutlastsItsPeerBalancer(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 1})
	first, start, sessions := w.Hosts[0], time.Now(), w.startSessions(t)
	first.Kill(t)
	w.expectQuiet(t, start)
	first.Start(t)

	t.Log("Once there is a second host, it does not.")
	second := w.Join(t, w.NewEdgeHost(t, "lb-2"))
	w.AwaitHealthy(t)
	w.expectQuiet(t, start)
	sessions.StopClean(t)
	for _, address := range w.addresses {
		first.Await(t, "a lifetime", func() error {
			return framework.HasText(first.Host.IP(t, fmt.Sprint("address show to ", address)), "valid_lft 1sec")
		})
	}
	first.Kill(t)
	w.awaitServed(t, second)
	w.expectNeverShared(t, start)
}

func TestAddressNeedsNoServer(t *testing.T) {
	t.Parallel()
	for dataPlane, hosts := range map[string]int{"haproxy": 2, "proxy": 3} {
		t.Run(dataPlane, func(t *testing.T) {
			t.Parallel()
			w := startWebSite(t, framework.EdgeOptions{Hosts: hosts, DataPlane: dataPlane})
			holder, server := w.Hosts[0], w.Replicas[0]
			w.Gather(t, holder, w.addresses...)
			start, sessions := time.Now(), w.startSessions(t)
			server.Kill(t)
			w.expectQuiet(t, start)
			sessions.StopClean(t)

			t.Log("The holder is lost, and then all the others.")
			holder.PowerOff(t)
			w.awaitServed(t, w.Others(holder)...)
			for _, h := range w.Others(holder) {
				h.PowerOff(t)
			}
			w.awaitGone(t, w.addresses...)

			t.Log("All boot at once.")
			booted := time.Now()
			for _, h := range w.Hosts {
				h.PowerOn(t)
			}
			w.awaitServed(t)

			t.Log("They still settle a failure among themselves.")
			holder = w.AwaitHolder(t, w.addresses[0])
			holder.Kill(t)
			w.awaitServed(t, w.Others(holder)...)
			w.expectNeverShared(t, booted)

			t.Log("The server's return moves nothing.")
			settled := time.Now()
			holder.Start(t)
			server.Start(t)
			server.WaitReady(t)
			w.awaitHoldersInStatus(t)
			w.AwaitHealthy(t)
			w.expectQuiet(t, settled)
		})
	}
}

func TestAddressAvoidsStaleAndRevokedHosts(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 3})
	holder, current, stale := w.Hosts[0], w.Hosts[1], w.Hosts[2]
	// With this many addresses, the hash alone would give some to each host.
	for i := range 5 {
		w.addresses = append(w.addresses, w.Bind(t, fmt.Sprint("more-", i))...)
	}
	w.Gather(t, holder, w.addresses...)

	t.Log("The server cannot reach one host, which misses a new peer.")
	allow := stale.Station.DropInput(t, fmt.Sprint("tcp dport ", framework.HeartbeatPort))
	w.AddBackend(t, "b")
	current.Await(t, "the new peer", func() error {
		// Each binding has two addresses, and now two servers.
		if servers := current.HAProxy().Servers(t); len(servers) != len(w.addresses) {
			return fmt.Errorf("HAProxy has %q", servers)
		}
		return nil
	})
	w.expectQuiet(t, time.Now())
	holder.PowerOff(t)
	w.awaitServed(t, current)

	t.Log("A revoked host gives its addresses up, and does not take them even when no other can.")
	allow()
	revoked := time.Now()
	w.Kubectl(t, "peering", "revoke", "--role", "balancer", current.Name)
	w.awaitServed(t, stale)
	w.awaitHoldersInStatus(t)
	w.expectNeverShared(t, revoked)
	stale.PowerOff(t)
	abandoned := time.Now()
	current.Restart(t)
	current.AwaitLog(t, "was revoked")
	time.Sleep(quietPeriod)
	w.expectNoMove(t, abandoned)
}
