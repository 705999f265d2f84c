//go:build e2e

package address_test

import (
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAddressIsNeverOneThatBelongsToTheSubnetOrAHost(t *testing.T) {
	t.Parallel()
	w := &webSite{Edge: framework.StartEdge(t, framework.EdgeOptions{Hosts: 2, DataPlane: "proxy"})}
	first, second := w.Hosts[0].Station, w.Hosts[1].Station
	last := w.Spare4(14)
	w.addresses = []netip.Addr{last, w.Spare6(0)}
	w.SetProvider(t, v1alpha1.LBProviderSpec{Announce: v1alpha1.AnnounceLayer2, Addresses: []string{
		w.Subnet4.Addr().String(), first.Address + "-" + second.Address, fmt.Sprint(last, "-", last.Next()),
		w.Subnet6.Addr().String(), first.Address6 + "-" + second.Address6, w.Spare6(0).String(),
	}})
	w.AddBackend(t, "a")
	if got := w.Bind(t, "web"); !slices.Equal(got, w.addresses) {
		t.Fatalf("the binding has %v, want the only usable addresses, %v", got, w.addresses)
	}
	w.awaitProvider(t, "two addresses, both in use", func(status v1alpha1.LBProviderStatus) bool {
		return status.Pool != nil && status.Pool.Total == 2 && status.Pool.Free == 0
	})

	step(t, "naming one does not help", func(t *testing.T) {
		for i, address := range []netip.Addr{w.Subnet4.Addr(), last.Next(), netip.MustParseAddr(second.Address6)} {
			name := fmt.Sprint("named-", i)
			w.Create(t, framework.NewEdgeBinding(name, address))
			w.awaitOutput(t, []string{"get", "lbbinding", name, "-o", `jsonpath={.status.conditions[?(@.status=="False")].message}`}, address.String())
			if got := w.Kubectl(t, "get", "lbbinding", name, "-o", "jsonpath={.status.addresses}{.status.ingress}"); got != "" {
				t.Errorf("the binding that names %s has %s", address, got)
			}
			w.Kubectl(t, "delete", "lbbinding", name)
		}
	})
	step(t, "a binding waits for an exhausted pool", func(t *testing.T) {
		w.Create(t, framework.NewEdgeBinding("waiting"))
		w.awaitBindingReason(t, "waiting", v1alpha1.ReasonPoolExhausted, framework.EdgeProvider)
		w.awaitDegraded(t, v1alpha1.ReasonPoolExhausted)
		w.awaitOutput(t, []string{"peering", "status"}, v1alpha1.ReasonPoolExhausted)

		w.Kubectl(t, "delete", "lbbinding", "web")
		if got := w.AwaitIngress(t, "waiting"); !slices.Equal(got, w.addresses) {
			t.Fatalf("the binding has %v, want those that were freed, %v", got, w.addresses)
		}
		w.awaitServed(t)
		w.AwaitHealthy(t)
	})
}

func TestAddressLeavesTheHostsOwnNetworkAlone(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2})
	holder := w.Hosts[0]
	w.Gather(t, holder, w.addresses...)

	step(t, "it is never a source", func(t *testing.T) {
		// Connecting a UDP socket chooses the source and sends nothing. IPv6 prefers the nearest address.
		for _, to := range []string{w.Gateway, w.Spare4(1).String(), "203.0.113.1", w.Gateway6, w.Spare6(1).String(), "2001:db8:ffff::1"} {
			framework.Must(t, holder.Host.Do(func() error {
				conn, err := net.Dial("udp", framework.HostPort(to, 9))
				if err != nil {
					return err
				}
				if from := conn.LocalAddr().(*net.UDPAddr).IP.String(); from != holder.Host.Address && from != holder.Station.Address6 {
					t.Errorf("the holder sends to %s from %s", to, from)
				}
				return conn.Close()
			}))
		}
	})
	step(t, "one added by hand is never removed", func(t *testing.T) {
		byHand := &webSite{Edge: w.Edge, addresses: []netip.Addr{w.Spare4(5), w.Spare6(5)}}
		w.Bind(t, "by-hand", byHand.addresses...)
		// The host had these addresses before it stopped, so its state says that they may be its own.
		w.Gather(t, holder, byHand.addresses...)
		holder.PowerOff(t)
		byHand.awaitServed(t, w.Others(holder)...)
		w.Others(holder)[0].PowerOff(t)
		for _, address := range byHand.addresses {
			holder.Station.AddOwnAddress(t, netip.PrefixFrom(address, address.BitLen()))
		}
		for _, h := range w.Hosts {
			h.PowerOn(t)
		}
		w.awaitDegraded(t, v1alpha1.ReasonAddressInUse)
		w.awaitServed(t)
		added := time.Now()

		w.SetDrain(t, holder, true)
		w.awaitServed(t, w.Others(holder)...)
		w.Kubectl(t, "delete", "lbbinding", "by-hand", "web")
		w.awaitGone(t, w.addresses...)
		holder.Restart(t)
		time.Sleep(quietPeriod)
		byHand.expectNoMove(t, added)
		for _, address := range byHand.addresses {
			framework.Must(t, framework.HasText(holder.Host.IP(t, fmt.Sprint("address show to ", address)), "valid_lft forever preferred_lft forever"))
		}
	})
}

func TestAddressStaysWithItsBalancer(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2})
	server, backup := w.Replicas[0], filepath.Join(framework.TempDir(t), "backup.tgz")
	runServer := func(verb string) {
		_, err := framework.Run(framework.Command{Path: server.Path, Args: []string{verb, "--data-dir=" + server.DataDir, backup}}, "")
		framework.Must(t, err)
	}
	// bindNew checks that a new binding gets addresses that no balancer has.
	bindNew := func(binding *v1alpha1.LBBinding) []netip.Addr {
		t.Helper()
		w.Create(t, binding)
		got := w.AwaitIngress(t, binding.Name)
		if slices.ContainsFunc(got, func(address netip.Addr) bool { return slices.Contains(w.addresses, address) }) {
			t.Fatalf("%s got %v, although balancers have %v", binding.Name, got, w.addresses)
		}
		w.addresses = append(w.addresses, got...)
		w.awaitServed(t)
		return got
	}
	expectAt := func(name string, want []netip.Addr) {
		t.Helper()
		if got := w.AwaitIngress(t, name); !slices.Equal(got, want) {
			t.Fatalf("%s is at %v, and its balancer was at %v", name, got, want)
		}
	}
	ofWeb := slices.Clone(w.addresses)
	w.Bind(t, "deleted")
	runServer("backup")

	t.Log("After the backup, a binding is deleted and another gets its addresses.")
	w.Kubectl(t, "delete", "lbbinding", "deleted")
	retained := framework.NewEdgeBinding("retained")
	retained.Spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain
	ofRetained := bindNew(retained)
	before := &webSite{Edge: w.Edge, addresses: slices.Clone(w.addresses)}
	start, sessions := time.Now(), w.startSessions(t)

	t.Log("A retained balancer keeps them, also under a new leader, until a binding adopts it.")
	w.Kubectl(t, "delete", "lbbinding", retained.Name)
	server.Restart(t)
	server.WaitReady(t)
	ofLater := bindNew(framework.NewEdgeBinding("later"))
	w.Create(t, retained)
	expectAt(retained.Name, ofRetained)

	t.Log("The backup knows two of the balancers no more, and has one's addresses for the deleted binding.")
	server.Stop(t)
	runServer("restore")
	server.Start(t)
	server.WaitReady(t)
	expectAt("web", ofWeb)
	bindNew(framework.NewEdgeBinding("newest"))
	w.Create(t, framework.NewEdgeBinding("later"))
	expectAt("later", ofLater)
	w.Create(t, retained)
	expectAt(retained.Name, ofRetained)
	if got := w.AwaitIngress(t, "deleted"); slices.ContainsFunc(got, func(address netip.Addr) bool { return slices.Contains(w.addresses, address) }) {
		t.Errorf("the binding that the backup brought back has %v, although other balancers have %v", got, w.addresses)
	}
	before.expectNoMove(t, start)
	sessions.StopClean(t)
}
