package protocol

// This file has the messages about floating addresses, which only joined hosts are sent.

import (
	"fmt"
	"net/netip"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// MaxFloatingAddresses limits the addresses that a pool gives out, since one datagram lists them all.
	MaxFloatingAddresses = 1024
	// MaxFloatingIPv6 is lower, because Linux goes through all IPv6 addresses whenever one is renewed.
	MaxFloatingIPv6 = 256
)

// CheckFloatingCount refuses more addresses than a host can announce.
func CheckFloatingCount(addresses []netip.Addr) error {
	var ipv6 int
	for _, address := range addresses {
		if address.Is6() {
			ipv6++
		}
	}
	if len(addresses) > MaxFloatingAddresses || ipv6 > MaxFloatingIPv6 {
		return fmt.Errorf("a host can announce at most %d addresses, and %d of IPv6", MaxFloatingAddresses, MaxFloatingIPv6)
	}
	return nil
}

// Announce tells a host how to announce its balancers' floating addresses. The host keeps it on disk.
type Announce struct {
	Stamp `json:",inline"`
	// Mode is empty if the host is to announce nothing.
	Mode v1alpha1.AnnounceMode `json:"mode,omitempty"`
	// Name is the host's own.
	Name string `json:"name"`
	// Drained asks the host to hand its addresses over.
	Drained bool `json:"drained,omitempty"`
	// Others are the provider's other hosts, alive or not.
	Others []OtherHost `json:"others,omitempty"`
}

// OtherHost is a host with which another exchanges heartbeats.
type OtherHost struct {
	Name string `json:"name"`
	// Address is that of its control port. Heartbeats go there by UDP.
	Address netip.AddrPort `json:"address"`
	// Key has 32 bytes. It authenticates the heartbeats of this pair of hosts, in both directions.
	Key []byte `json:"key"`
}

// Addresses asks which floating addresses a host holds. The host holds the call until the answer is new.
type Addresses struct {
	// Cursor is that of the last reply, or empty.
	Cursor string `json:"cursor,omitempty"`
}

// AddressesReply answers Addresses. It is the whole state, never a difference.
type AddressesReply struct {
	// Cursor stands for this reply's content. Only the host can read it.
	Cursor string `json:"cursor"`
	// Addresses has each address that the host is to announce, in order.
	Addresses []AddressReport `json:"addresses,omitempty"`
	// Networks are the host's other addresses, each with the length of its subnet, such as 192.0.2.21/24.
	// It has none that peer-balancer has added, and none that is loopback or link-local.
	Networks []netip.Prefix `json:"networks,omitempty"`
	// Unheard names the other hosts whose heartbeats do not arrive.
	Unheard []string `json:"unheard,omitempty"`
}

// AddressReport is what one host knows of one floating address.
type AddressReport struct {
	IP netip.Addr `json:"ip"`
	// Held means that the address is on this host, even if another program has put it there.
	Held bool `json:"held,omitempty"`
	// HeldBy names another host that has fallen silent, and whose machine still answers for the address.
	HeldBy string `json:"heldBy,omitempty"`
	// AnsweredBy is the MAC address of some other machine that answers for an address which this host would take.
	// It may be a host of the provider whose heartbeats do not arrive.
	AnsweredBy string `json:"answeredBy,omitempty"`
	// Reason, such as v1alpha1.ReasonNotOnSubnet, says why this host cannot hold the address, or
	// what is wrong although it does. Message says what to do about it.
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
}
