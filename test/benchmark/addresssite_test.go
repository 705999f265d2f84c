//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// addressSite has two balancer hosts with floating addresses. Either they announce those themselves, or
// keepalived does beside the same data plane.
type addressSite struct {
	*framework.Edge
	addresses []netip.Addr
	// keepalived is empty on our side.
	keepalived map[*framework.EdgeHost]framework.Keepalived
}

// startAddressSite makes a binding for each of up to 250 addresses.
func startAddressSite(t *testing.T, withKeepalived bool, dataPlane string, count int) *addressSite {
	// A segment's own subnet is too small, so the machines get a second one.
	inSubnet := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 51, 100, byte(n)}) }
	const firstFloating = 4
	provider := &v1alpha1.LBProviderSpec{Addresses: []string{fmt.Sprint(inSubnet(firstFloating), "-", inSubnet(254))}}
	if !withKeepalived {
		provider.Announce = v1alpha1.AnnounceLayer2
	}
	s := &addressSite{
		Edge:       framework.StartEdge(t, framework.EdgeOptions{Hosts: 2, DataPlane: dataPlane, Provider: provider}),
		keepalived: map[*framework.EdgeHost]framework.Keepalived{},
	}
	for i, m := range []*framework.Station{s.Visitor, s.Hosts[0].Station, s.Hosts[1].Station} {
		m.AddOwnAddress(t, netip.PrefixFrom(inSubnet(i+1), 24))
	}
	s.AddBackend(t, "a")
	for i := range count {
		s.addresses = append(s.addresses, inSubnet(firstFloating+i))
		s.Create(t, framework.NewEdgeBinding(fmt.Sprint("web-", i), s.addresses[i]))
	}
	for i := range count {
		s.AwaitIngress(t, fmt.Sprint("web-", i))
	}
	if withKeepalived {
		for _, h := range s.Hosts {
			s.keepalived[h] = h.Station.StartKeepalived(t, s.addresses...)
		}
	} else {
		s.Gather(t, s.Hosts[0], s.addresses...)
	}
	return s
}

func (s *addressSite) usesKeepalived() bool { return len(s.keepalived) > 0 }

// probed is the address that the client probes. Of many, it is the one that moves last.
func (s *addressSite) probed() netip.Addr { return s.addresses[len(s.addresses)-1] }

// holderEvent happens to the host that holds the addresses.
type holderEvent func(*addressSite, *testing.T, *framework.EdgeHost) (undo func())

func (s *addressSite) loseMachine(t *testing.T, h *framework.EdgeHost) func() {
	if !s.usesKeepalived() {
		h.PowerOff(t)
		return func() { h.PowerOn(t) }
	}
	h.Station.Cut(t)
	restart := s.killAnnouncer(t, h)
	h.PowerOff(t)
	return func() {
		h.PowerOn(t)
		restart()
	}
}

func (s *addressSite) killBalancer(t *testing.T, h *framework.EdgeHost) func() {
	h.Kill(t)
	return func() { h.Start(t) }
}

func (s *addressSite) freezeBalancer(t *testing.T, h *framework.EdgeHost) func() {
	h.Freeze(t)
	return func() { h.Resume(t) }
}

func (s *addressSite) killAnnouncer(t *testing.T, h *framework.EdgeHost) func() {
	if !s.usesKeepalived() {
		return s.killBalancer(t, h)
	}
	k := s.keepalived[h]
	// Frozen first, since the child would take the death of its parent as a request to hand over.
	k.SignalAll(t, syscall.SIGSTOP)
	k.SignalAll(t, syscall.SIGKILL)
	k.Wait(t)
	return func() { k.Start(t) }
}

func (s *addressSite) freezeAnnouncer(t *testing.T, h *framework.EdgeHost) func() {
	if !s.usesKeepalived() {
		return s.freezeBalancer(t, h)
	}
	s.keepalived[h].SignalAll(t, syscall.SIGSTOP)
	return func() { s.keepalived[h].SignalAll(t, syscall.SIGCONT) }
}

func (s *addressSite) freezeHAProxy(t *testing.T, h *framework.EdgeHost) func() {
	framework.Must(t, h.HAProxy().Signal(syscall.SIGSTOP))
	// peer-balancer may be in the middle of replacing it by then.
	return func() { _ = h.HAProxy().Signal(syscall.SIGCONT) }
}

func (s *addressSite) drain(t *testing.T, h *framework.EdgeHost) func() {
	if s.usesKeepalived() {
		s.keepalived[h].Stop(t)
		return func() { s.keepalived[h].Start(t) }
	}
	s.SetDrain(t, h, true)
	return func() { s.SetDrain(t, h, false) }
}

// announcer returns the process that moves a host's addresses.
func (s *addressSite) announcer(h *framework.EdgeHost) *framework.Process {
	if s.usesKeepalived() {
		return s.keepalived[h].Process
	}
	return h.Process
}

// filterHeartbeats has each host's firewall drop those of the other.
func (s *addressSite) filterHeartbeats(t *testing.T) {
	match := fmt.Sprint("udp dport ", framework.HeartbeatPort)
	if s.usesKeepalived() {
		match = "ip protocol 112" // VRRP
	}
	for _, h := range s.Hosts {
		h.Station.DropInput(t, match)
	}
}
