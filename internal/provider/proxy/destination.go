package proxy

// A client takes an answer only from the address that it sent to. This file lets a socket
// with a wildcard address learn that address for each datagram, and answer from it.

import (
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// destinations reads the control messages of one wildcard socket. Its methods do nothing if it is nil.
type destinations struct{ ipv4Only bool }

func reportDestinations(conn *net.UDPConn, wildcard netip.Addr) (*destinations, error) {
	if wildcard.Is4() {
		return &destinations{ipv4Only: true}, ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true)
	}
	return &destinations{}, ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
}

func (d *destinations) newBuffer() []byte {
	switch {
	case d == nil:
		return nil
	case d.ipv4Only:
		return ipv4.NewControlMessage(ipv4.FlagDst)
	}
	return ipv6.NewControlMessage(ipv6.FlagDst)
}

// read returns the address that a datagram was sent to. If that is unknown, the kernel chooses the source of the answers.
func (d *destinations) read(control []byte) netip.Addr {
	var destination net.IP
	switch {
	case d == nil:
	case d.ipv4Only:
		var message ipv4.ControlMessage
		_ = message.Parse(control)
		destination = message.Dst
	default:
		var message ipv6.ControlMessage
		_ = message.Parse(control)
		destination = message.Dst
	}
	address, _ := netip.AddrFromSlice(destination)
	return address.Unmap()
}

// sendFrom returns the control message that sends a datagram from an address. A socket of both families takes either kind.
func sendFrom(local netip.Addr) []byte {
	switch {
	case !local.IsValid():
		return nil
	case local.Is4():
		return (&ipv4.ControlMessage{Src: local.AsSlice()}).Marshal()
	}
	return (&ipv6.ControlMessage{Src: local.AsSlice()}).Marshal()
}
