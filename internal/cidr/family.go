package cidr

import (
	"net/netip"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// FamilyOf returns an address's family. An IPv4-mapped address counts as IPv6, so unmap it first.
func FamilyOf(address netip.Addr) v1alpha1.IPFamily {
	if address.Is4() {
		return v1alpha1.IPFamilyIPv4
	}
	return v1alpha1.IPFamilyIPv6
}
