package announce

import (
	"bytes"
	"net"
	"net/netip"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

// arpSocket probes and announces as RFC 5227 describes. The kernel answers for the addresses that it has.
type arpSocket struct{ *arp.Client }

func openARP(ifi *net.Interface) (neighbours, error) {
	client, err := arp.Dial(ifi)
	return arpSocket{client}, err
}

// probe gives no sender address, so it changes nobody's cache.
func (s arpSocket) probe(p rule.Probe) error {
	to := ethernet.Broadcast
	if p.To != (rule.MAC{}) {
		to = p.To[:]
	}
	return s.request(netip.IPv4Unspecified(), p.Address, to)
}

func (s arpSocket) announce(ip netip.Addr) error { return s.request(ip, ip, ethernet.Broadcast) }

func (s arpSocket) request(sender, target netip.Addr, to net.HardwareAddr) error {
	packet, err := arp.NewPacket(arp.OperationRequest, s.HardwareAddr(), sender, make(net.HardwareAddr, len(to)), target)
	if err != nil {
		return err
	}
	return s.WriteTo(packet, to)
}

func (s arpSocket) read() (sighting, bool) {
	packet, frame, err := s.Read()
	if err != nil || len(packet.SenderHardwareAddr) != len(rule.MAC{}) {
		return sighting{}, false
	}
	from := rule.MAC(packet.SenderHardwareAddr)
	if !packet.SenderIP.IsUnspecified() {
		return sighting{address: packet.SenderIP, from: from}, true
	}
	return sighting{address: packet.TargetIP, from: from, probe: true}, bytes.Equal(frame.Destination, ethernet.Broadcast)
}
