// Package hostlb holds the rules common to the providers that listen on this
// host's own addresses, so that a binding means the same under each of them.
package hostlb

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// defaultBindAddress exposes nothing until the operator says so.
const defaultBindAddress = "127.0.0.1"

// Host says where balancers may listen.
type Host struct {
	bind    netip.Addr
	allowed []netip.Prefix
	local   func() []netip.Addr
}

// NewHost returns a Host whose balancers listen on bindAddress, unless they ask for addresses within allowed.
func NewHost(bindAddress string, allowed []netip.Prefix) (Host, error) {
	if bindAddress == "" {
		bindAddress = defaultBindAddress
	}
	bind, err := netip.ParseAddr(bindAddress)
	if err != nil || bind.Zone() != "" || bind.IsMulticast() {
		return Host{}, fmt.Errorf("bind address %q is not a unicast IP address without a zone", bindAddress)
	}
	return Host{bind: bind.Unmap(), allowed: allowed, local: localAddresses()}, nil
}

// ValidateBindAddress checks the bindAddress of a provider's configuration.
func ValidateBindAddress(bindAddress string, path *field.Path) field.ErrorList {
	if _, err := NewHost(bindAddress, nil); err != nil {
		return field.ErrorList{field.Invalid(path, bindAddress, "must be a unicast IP address without a zone")}
	}
	return nil
}

// Check refuses what no provider on a host can honour.
func (h Host) Check(spec provider.Spec) error {
	for _, listener := range spec.Listeners {
		if listener.Protocol != v1alpha1.ProtocolTCP {
			return provider.Unsupported("spec.ports: port %d is %s, and this provider carries only TCP", listener.Port, listener.Protocol)
		}
	}
	// A Service's are its annotations, which are mostly meant for others.
	if len(spec.Parameters) > 0 && spec.Service == nil {
		return provider.Unsupported("spec.parameters: this provider takes none")
	}
	if spec.Service != nil && spec.Service.ExternalTrafficPolicy == v1alpha1.ExternalTrafficPolicyLocal {
		return provider.Unsupported("spec.service.externalTrafficPolicy: this provider cannot tell which nodes have the Service's pods; use Cluster")
	}
	for _, address := range spec.Addresses {
		address = address.Unmap()
		if address != h.bind && !slices.ContainsFunc(h.allowed, func(p netip.Prefix) bool { return p.Contains(address) }) {
			return provider.NotAllowed("spec.addresses: this provider listens on %s, and its operator has not allowed %s", h.bind, address)
		}
	}
	return nil
}

// Addresses returns the addresses that a balancer listens on, each once.
func (h Host) Addresses(spec provider.Spec) []netip.Addr {
	if len(spec.Addresses) == 0 {
		return []netip.Addr{h.bind}
	}
	var addresses []netip.Addr
	for _, address := range spec.Addresses {
		if !slices.Contains(addresses, address.Unmap()) {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}

// Ingress returns where clients reach a balancer that listens on the addresses.
// Without mode Proxy, kube-proxy would send pods' traffic around the balancer.
func Ingress(addresses []netip.Addr) []v1alpha1.Ingress {
	var ingress []v1alpha1.Ingress
	for _, address := range addresses {
		ingress = append(ingress, v1alpha1.Ingress{IP: address.String(), IPMode: v1alpha1.IPModeProxy})
	}
	return ingress
}

// Overlap reports whether two sockets cannot both listen. The IPv6 wildcard takes in IPv4 as well.
func Overlap(a, b netip.AddrPort) bool {
	covers := func(wide, narrow netip.Addr) bool {
		return wide == narrow || wide.IsUnspecified() && (wide.Is6() || narrow.Is4())
	}
	return a.Port() == b.Port() && (covers(a.Addr(), b.Addr()) || covers(b.Addr(), a.Addr()))
}

// ListenError explains a failure to listen in words that the binding's owner can act on.
func ListenError(address netip.AddrPort, err error) error {
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return provider.Conflict("%s is already in use on the balancer's host; choose another port, or stop what listens there", address)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return provider.Conflict("%s is not an address of the balancer's host; add it to an interface, or set the ip_nonlocal_bind sysctl for a floating address", address.Addr())
	case errors.Is(err, syscall.EACCES):
		return provider.NotAllowed("the balancer may not listen on %s; choose a port above 1023, or give it CAP_NET_BIND_SERVICE", address)
	}
	return fmt.Errorf("listen on %s: %w", address, err)
}
