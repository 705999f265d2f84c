//go:build e2e

package address_test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// No machine has these subnets. Only the router knows the way, from BGP.
const (
	routedPool4 = "198.51.100.16/28"
	routedPool6 = "2001:db8:ffff::10/124"
)

// BFD is slower here than it need be, so that a busy machine does not trip it.
const birdCommon = `
log stderr all;
router id %s;
protocol device {}
protocol bfd { interface "eth0" { interval 300 ms; multiplier 8; }; }
template bgp quick { bfd on; connect delay time 1; connect retry time 1; error wait time 1, 2; }
`

const birdOnHost = `
protocol direct { ipv4; ipv6; interface "lo"; }
protocol bgp from quick {
    local as 64512;
    neighbor %s as 64513;
    ipv4 { import none; export where net ~ [ ` + routedPool4 + `{32,32} ]; };
    ipv6 { import none; export where net ~ [ ` + routedPool6 + `{128,128} ]; };
}
`

const birdOnRouter = `
protocol kernel { ipv4 { export all; }; merge paths; }
protocol kernel { ipv6 { export all; }; merge paths; }
`

const birdNeighbour = `
protocol bgp from quick { local as 64513; neighbor %s as 64512; ipv4 { import all; export none; }; ipv6 { import all; export none; }; }
`

func startBIRD(t *testing.T, m *framework.Station, config string) *framework.Process {
	t.Helper()
	file := framework.WriteFile(t, "bird.conf", fmt.Sprintf(birdCommon, m.Address)+config)
	return framework.Start(t, framework.Command{Name: "bird-" + m.Name, Path: framework.Tool(t, "bird", ""), Host: m.Host, Args: []string{
		"-f", "-c", file, "-s", filepath.Join(filepath.Dir(file), "bird.ctl"),
	}})
}

// startRouter starts a router that speaks BGP with the hosts, and through which the client reaches the pools.
func (w *webSite) startRouter(t *testing.T) *framework.Station {
	t.Helper()
	router, config := w.NewStation(t, "router"), birdOnRouter
	router.Sysctl(t, "net.ipv4.ip_forward", "1")
	router.Sysctl(t, "net.ipv6.conf.all.forwarding", "1")
	// The client shares the hosts' segment, and must not learn a way around the router.
	w.Visitor.DropInput(t, "icmp type redirect drop\nicmpv6 type nd-redirect")
	for pool, via := range map[string]string{routedPool4: router.Address, routedPool6: router.Address6} {
		w.Visitor.IP(t, "route add "+pool+" via "+via)
		router.IP(t, "route add unreachable "+pool)
	}
	for _, h := range w.Hosts {
		config += fmt.Sprintf(birdNeighbour, h.Host.Address)
	}
	startBIRD(t, router, config)
	return router
}

// awaitRoutes waits until the router sends each address to exactly these hosts, and the client gets answers.
func (w *webSite) awaitRoutes(t *testing.T, router *framework.Station, hosts ...*framework.EdgeHost) {
	t.Helper()
	for _, address := range w.addresses {
		family := "-4"
		if address.Is6() {
			family = "-6"
		}
		framework.Eventually(t, fmt.Sprint("the routes to ", address), func() error {
			routes := router.IP(t, fmt.Sprint(family, " route show ", address))
			words := strings.Fields(routes)
			for _, h := range w.Hosts {
				if used := slices.Contains(words, h.Host.Address) || slices.Contains(words, h.Station.Address6); used != slices.Contains(hosts, h) {
					return fmt.Errorf("whether they go through %s is %t: %s", h.Name, used, routes)
				}
			}
			return w.Serves(address)
		})
	}
}

func TestAddressIsRoutedToHealthyHostsByBIRD(t *testing.T) {
	t.Parallel()
	segment := framework.NewSegment(t)
	onLink := []netip.Addr{segment.Spare4(0), segment.Spare6(0)}
	w := &webSite{Edge: framework.StartEdge(t, framework.EdgeOptions{Segment: segment, Hosts: 3, Provider: &v1alpha1.LBProviderSpec{
		Addresses: []string{routedPool4, routedPool6, onLink[0].String(), onLink[1].String()}, Announce: v1alpha1.AnnounceRouted,
	}})}
	router, birds := w.startRouter(t), map[*framework.EdgeHost]*framework.Process{}
	for _, h := range w.Hosts {
		birds[h] = startBIRD(t, h.Station, fmt.Sprintf(birdOnHost, router.Address))
	}
	w.AddBackend(t, "a")

	step(t, "no host answers ARP or neighbour discovery", func(t *testing.T) {
		w.Create(t, framework.NewEdgeBinding("on-link", onLink...))
		w.awaitDegraded(t, v1alpha1.ReasonCannotAnnounce, "arp_ignore=1", "arp_announce=2")
		for _, h := range w.Hosts {
			h.Host.Sysctl(t, "net.ipv4.conf.all.arp_ignore", "1")
			h.Host.Sysctl(t, "net.ipv4.conf.all.arp_announce", "2")
		}
		for _, address := range onLink {
			w.awaitProvider(t, "three holders", func(status v1alpha1.LBProviderStatus) bool { return len(poolEntry(status, address).Holders) == 3 })
			if w.Serves(address) == nil {
				t.Errorf("the client reaches %s with no route", address)
			}
		}
	})

	w.addresses = w.Bind(t, "web", netip.MustParsePrefix(routedPool4).Addr().Next(), netip.MustParsePrefix(routedPool6).Addr().Next())
	w.awaitRoutes(t, router, w.Hosts...)
	w.awaitHoldersInStatus(t)
	withdraws := func(name string, h *framework.EdgeHost, inject, mend func(*testing.T)) {
		step(t, name, func(t *testing.T) {
			inject(t)
			w.awaitRoutes(t, router, w.Others(h)...)
			w.awaitHoldersInStatus(t)
			mend(t)
			w.awaitRoutes(t, router, w.Hosts...)
		})
	}
	a, b, c := w.Hosts[0], w.Hosts[1], w.Hosts[2]
	withdraws("drained", a, func(t *testing.T) { w.SetDrain(t, a, true) }, func(t *testing.T) { w.SetDrain(t, a, false) })
	withdraws("peer-balancer frozen", b, func(t *testing.T) { b.Freeze(t) }, func(t *testing.T) { b.Resume(t) })
	withdraws("HAProxy frozen", c,
		func(t *testing.T) { framework.Must(t, c.HAProxy().Signal(syscall.SIGSTOP)) },
		func(*testing.T) { _ = c.HAProxy().Signal(syscall.SIGCONT) })
	withdraws("machine lost", a,
		func(t *testing.T) { a.PowerOff(t); birds[a].Kill(t) },
		func(t *testing.T) { a.PowerOn(t); birds[a].Start(t) })

	w.Kubectl(t, "delete", "lbbinding", "web")
	w.awaitGone(t, w.addresses...)
}
