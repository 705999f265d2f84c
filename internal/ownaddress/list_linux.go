package ownaddress

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// listAddresses asks the kernel directly, since net.InterfaceAddrs gives neither flags nor lifetimes.
func listAddresses() ([]localAddress, error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, fmt.Errorf("listing the machine's addresses: %w", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, fmt.Errorf("reading the list of the machine's addresses: %w", err)
	}
	var addresses []localAddress
	for _, message := range messages {
		if address, ok := parseAddress(&message); ok {
			addresses = append(addresses, address)
		}
	}
	return addresses, nil
}

// parseAddress returns false for a message that has no usable address.
func parseAddress(message *syscall.NetlinkMessage) (localAddress, bool) {
	var header unix.IfAddrmsg
	if message.Header.Type != unix.RTM_NEWADDR || binary.Read(bytes.NewReader(message.Data), binary.NativeEndian, &header) != nil {
		return localAddress{}, false
	}
	attributes, err := syscall.ParseNetlinkRouteAttr(message)
	if err != nil || header.Flags&unix.IFA_F_DADFAILED != 0 {
		return localAddress{}, false
	}
	var ip netip.Addr
	var times unix.IfaCacheinfo
	for _, attribute := range attributes {
		switch kind := attribute.Attr.Type; {
		// On a point-to-point link, IFA_ADDRESS is the other end.
		case kind == unix.IFA_LOCAL, kind == unix.IFA_ADDRESS && !ip.IsValid():
			ip, _ = netip.AddrFromSlice(attribute.Value)
		case kind == unix.IFA_CACHEINFO:
			_, _ = binary.Decode(attribute.Value, binary.NativeEndian, &times) // On an error the times stay zero.
		}
	}
	return localAddress{
		prefix:  netip.PrefixFrom(ip, int(header.Prefixlen)),
		link:    header.Index,
		created: times.Cstamp,
		expires: header.Flags&unix.IFA_F_PERMANENT == 0,
		// A floating address may have a lifetime too, but one of a few seconds.
		shortLived: header.Flags&unix.IFA_F_PERMANENT == 0 && times.Valid <= maxFloatingLifetimeSeconds,
		deprecated: header.Flags&unix.IFA_F_DEPRECATED != 0,
		// For IPv4, this bit marks a secondary address.
		temporary:  ip.Is6() && header.Flags&unix.IFA_F_TEMPORARY != 0,
		skippedDAD: header.Flags&unix.IFA_F_NODAD != 0,
	}, ip.IsValid()
}
