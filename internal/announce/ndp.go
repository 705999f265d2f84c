package announce

import (
	"errors"
	"net"
	"net/netip"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

// ndpSocket probes and announces by IPv6 neighbour discovery, RFC 4861.
type ndpSocket struct {
	*ndp.Conn
	ifi *net.Interface
}

func openNDP(ifi *net.Interface) (neighbours, error) {
	// The kernel chooses the source, since the link-local address is not usable for a while after a link comes up.
	conn, _, err := ndp.Listen(ifi, ndp.Unspecified)
	if err != nil {
		return nil, err
	}
	var filter ipv6.ICMPFilter
	filter.SetAll(true)
	filter.Accept(ipv6.ICMPTypeNeighborSolicitation)
	filter.Accept(ipv6.ICMPTypeNeighborAdvertisement)
	if err := errors.Join(conn.SetICMPFilter(&filter), conn.SetControlMessage(ipv6.FlagInterface|ipv6.FlagDst|ipv6.FlagHopLimit, true)); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return ndpSocket{conn, ifi}, nil
}

// probe solicits the address as any neighbour would, which reaches only a machine that has it. A broadcast
// also goes to all nodes. Other hosts see that copy, and can tell it from a client's solicitation.
func (s ndpSocket) probe(p rule.Probe) error {
	message := &ndp.NeighborSolicitation{TargetAddress: p.Address, Options: s.ownMAC(ndp.Source)}
	group, err := ndp.SolicitedNodeMulticast(p.Address)
	if err == nil {
		err = s.WriteTo(message, nil, group)
	}
	if err == nil && p.To == (rule.MAC{}) {
		err = s.WriteTo(message, nil, netip.IPv6LinkLocalAllNodes())
	}
	return err
}

func (s ndpSocket) announce(ip netip.Addr) error {
	return s.WriteTo(&ndp.NeighborAdvertisement{Override: true, TargetAddress: ip, Options: s.ownMAC(ndp.Target)}, nil, netip.IPv6LinkLocalAllNodes())
}

func (s ndpSocket) ownMAC(direction ndp.Direction) []ndp.Option {
	return []ndp.Option{&ndp.LinkLayerAddress{Direction: direction, Addr: s.ifi.HardwareAddr}}
}

func (s ndpSocket) read() (sighting, bool) {
	message, control, _, err := s.ReadFrom()
	// With a lower hop limit, it has come through a router.
	if err != nil || control == nil || control.IfIndex != s.ifi.Index || control.HopLimit != ndp.HopLimit {
		return sighting{}, false
	}
	switch m := message.(type) {
	case *ndp.NeighborAdvertisement:
		from, ok := macIn(m.Options)
		return sighting{address: m.TargetAddress, from: from}, ok
	case *ndp.NeighborSolicitation:
		from, ok := macIn(m.Options)
		return sighting{address: m.TargetAddress, from: from, probe: true}, ok && control.Dst.Equal(net.IPv6linklocalallnodes)
	}
	return sighting{}, false
}

// macIn finds the sender's MAC, which every answer to a multicast solicitation must have.
func macIn(options []ndp.Option) (rule.MAC, bool) {
	for _, option := range options {
		if a, ok := option.(*ndp.LinkLayerAddress); ok && len(a.Addr) == len(rule.MAC{}) {
			return rule.MAC(a.Addr), true
		}
	}
	return rule.MAC{}, false
}
