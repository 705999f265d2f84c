//go:build e2e

package address_test

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// holdsByMetric checks a host's gauge for an address.
func holdsByMetric(t *testing.T, h *framework.EdgeHost, address netip.Addr, want float64) error {
	if got := h.Metric(t, "peer_balancer_address_held", fmt.Sprintf("address=%q", address)); got != want {
		return fmt.Errorf("the gauge of %s for %s is %v, want %v", h.Name, address, got, want)
	}
	return nil
}

func TestAddressAndItsMovesAreShown(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2, Server: framework.ServerOptions{Kube: framework.StartKubeAPIServer(t, framework.KubeOptions{})}})
	first, second := w.Hosts[0], w.Hosts[1]
	w.Gather(t, first, w.addresses...)
	expectShown := func(holder *framework.EdgeHost) {
		t.Helper()
		w.awaitHoldersInStatus(t)
		for _, address := range w.addresses {
			w.awaitOutput(t, []string{"get", "lbproviders"}, fmt.Sprint(address, "=", holder.Name), " 14/16 ")
			w.awaitOutput(t, []string{"peering", "status"}, fmt.Sprint(address, " by ", holder.Name), "14 of 16 addresses free")
			holder.Await(t, "the gauge", func() error { return holdsByMetric(t, holder, address, 1) })
		}
	}
	expectShown(first)
	for _, address := range w.addresses {
		second.Await(t, "the gauge", func() error { return holdsByMetric(t, second, address, 0) })
	}
	counts := func() (moves, takeovers float64) {
		return w.Replicas[0].Metric(t, "peer_apiserver_address_moves_total", `provider="edge"`), second.Metric(t, "peer_balancer_address_takeovers_total")
	}
	movesBefore, takeoversBefore := counts()

	first.PowerOff(t)
	w.awaitServed(t, second)
	expectShown(second)
	framework.Eventually(t, "the counters", func() error {
		if moves, takeovers := counts(); moves != movesBefore+2 || takeovers != takeoversBefore+2 {
			return fmt.Errorf("the moves went from %v to %v and the takeovers from %v to %v, want two more of each", movesBefore, moves, takeoversBefore, takeovers)
		}
		return nil
	})
	w.awaitOutput(t, []string{"get", "events", "--field-selector=reason=AddressMoved,involvedObject.name=" + framework.EdgeProvider},
		w.addresses[0].String(), w.addresses[1].String(), "moved from lb-1 to lb-2")
}

func TestAddressProblemsHaveConditions(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2, DataPlane: "proxy"})
	// expect waits for a problem to show in each place where an operator would look.
	expect := func(t *testing.T, binding string, address netip.Addr, reason string, parts ...string) {
		t.Helper()
		w.awaitProvider(t, fmt.Sprint(reason, " and ", parts, " for ", address), func(status v1alpha1.LBProviderStatus) bool {
			entry := poolEntry(status, address)
			return entry.Reason == reason && framework.HasText(entry.Message, parts...) == nil
		})
		w.awaitDegraded(t, reason, parts...)
		w.awaitBindingReason(t, binding, reason, parts...)
		w.awaitOutput(t, []string{"peering", "status"}, append(parts, reason, address.String())...)
	}

	step(t, "a stranger answers", func(t *testing.T) {
		stranger := w.Visitor
		for i, address := range []netip.Addr{w.Spare4(5), w.Spare6(5)} {
			name, start := fmt.Sprint("contested-", i), time.Now()
			stranger.IP(t, fmt.Sprint("address add ", address, " dev eth0 preferred_lft 0"))
			framework.Eventually(t, "duplicate address detection to end", func() error {
				if out := stranger.IP(t, fmt.Sprint("address show tentative to ", address)); out != "" {
					return fmt.Errorf("it shows %s", out)
				}
				return nil
			})
			w.Create(t, framework.NewEdgeBinding(name, address))
			expect(t, name, address, v1alpha1.ReasonAddressInUse, stranger.MAC)
			if changes := w.Changes(t, address, start); changes.Shared() {
				t.Errorf("a host took the stranger's address: %v", changes)
			}
			stranger.IP(t, fmt.Sprint("address del ", netip.PrefixFrom(address, address.BitLen()), " dev eth0"))
			w.AwaitServed(t, address)
			w.AwaitIngress(t, name)
			w.AwaitHealthy(t)
		}
	})
	step(t, "a host is not on the subnet", func(t *testing.T) {
		address := netip.MustParseAddr("198.51.100.100")
		w.Kubectl(t, "patch", "lbprovider", framework.EdgeProvider, "--type=json", "-p", fmt.Sprintf(`[{"op": "add", "path": "/spec/addresses/-", "value": %q}]`, address))
		w.Create(t, framework.NewEdgeBinding("elsewhere", address))
		expect(t, "elsewhere", address, v1alpha1.ReasonNotOnSubnet, "lb-1")

		t.Log("One host that is on it takes the address, and the other is still reported.")
		w.Visitor.AddOwnAddress(t, netip.MustParsePrefix("198.51.100.9/24"))
		w.Hosts[0].Station.AddOwnAddress(t, netip.MustParsePrefix("198.51.100.1/24"))
		w.AwaitServed(t, address, w.Hosts[0])
		w.awaitDegraded(t, v1alpha1.ReasonNotOnSubnet, "lb-2")
		w.Hosts[1].Station.AddOwnAddress(t, netip.MustParsePrefix("198.51.100.2/24"))
		w.AwaitHealthy(t)
	})
	step(t, "a capability is missing", func(t *testing.T) {
		setpriv := framework.Tool(t, "setpriv", "")
		limited, whole := w.Hosts[0], w.Hosts[1]
		command := limited.Command
		for name, capability := range map[string]string{"CAP_NET_ADMIN": "net_admin", "CAP_NET_RAW": "net_raw"} {
			limited.Path, limited.Args = setpriv, append([]string{"--bounding-set=-" + capability, "--inh-caps=-" + capability, command.Path}, command.Args...)
			limited.Restart(t)
			w.awaitDegraded(t, v1alpha1.ReasonMissingCapability, limited.Name, name)
			w.awaitOutput(t, []string{"peering", "status"}, v1alpha1.ReasonMissingCapability, name)
			w.awaitServed(t, whole)
		}
		limited.Command = command
		limited.Restart(t)
		w.AwaitHealthy(t)
	})
}

func TestAddressHolderThatLacksOneOfItsBalancersIsShown(t *testing.T) {
	t.Parallel()
	const mailPort = 25
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2, DataPlane: "proxy"})
	other, holder, address := w.Hosts[0], w.Hosts[1], w.addresses[0]
	// The host that has been reachable for longest decides on a new balancer, so let that be the other.
	holder.Restart(t)
	w.AwaitHosts(t)
	w.Gather(t, holder, address)
	var squatter net.Listener
	framework.Must(t, holder.Host.Do(func() (err error) {
		squatter, err = net.Listen("tcp4", fmt.Sprint(":", mailPort))
		return err
	}))
	defer squatter.Close()

	mail := framework.NewEdgeBinding("mail", address)
	mail.Spec.Ports[0].Port = mailPort
	w.Create(t, mail)
	w.awaitBindingReason(t, "mail", v1alpha1.ReasonAddressNotHeld, holder.Name, address.String())
	isReady := func(name string) error {
		binding, err := w.Peering.LBBindings(metav1.NamespaceDefault).Get(t.Context(), name, metav1.GetOptions{})
		if err == nil && !meta.IsStatusConditionTrue(binding.Status.Conditions, v1alpha1.ConditionReady) {
			err = fmt.Errorf("%s has the conditions %+v", name, binding.Status.Conditions)
		}
		return err
	}
	if isReady("mail") == nil {
		t.Error("the binding is Ready, although its clients reach another program")
	}
	framework.Must(t, isReady("web"))

	w.SetDrain(t, holder, true)
	w.AwaitHolder(t, address, other)
	framework.Eventually(t, "the binding to be Ready", func() error { return isReady("mail") })
}
