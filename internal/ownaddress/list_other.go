//go:build !linux

package ownaddress

import (
	"fmt"
	"net"
	"net/netip"
)

// listAddresses knows neither links, flags nor lifetimes here, so only a /32 or /128 looks floating.
func listAddresses() (all []localAddress, err error) {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("listing the machine's addresses: %w", err)
	}
	for i, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			all = append(all, localAddress{prefix: prefix, link: uint32(i)})
		}
	}
	return all, nil
}
