package hostlb

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// defaultBindAddress is loopback, so that nothing is exposed until the operator says so.
const defaultBindAddress = "127.0.0.1"

// Host says where on this machine balancers may listen.
type Host struct {
	// bind is shared by the copies of a Host. See Engine.SetBindAddress.
	bind    *atomic.Pointer[netip.Addr]
	allowed []netip.Prefix
	// local lists the addresses of the machine's interfaces.
	local func() []netip.Addr
}

// NewHost returns a Host whose balancers listen on bindAddress, unless they ask for addresses within allowed.
func NewHost(bindAddress string, allowed []netip.Prefix) (Host, error) {
	bind, err := netip.ParseAddr(cmp.Or(bindAddress, defaultBindAddress))
	if err != nil || bind.Zone() != "" || bind.IsMulticast() {
		return Host{}, fmt.Errorf("bind address %q is not a unicast IP address without a zone", bindAddress)
	}
	h := Host{bind: &atomic.Pointer[netip.Addr]{}, allowed: allowed, local: localAddresses()}
	h.bind.Store(new(bind.Unmap()))
	return h, nil
}

// ValidateBindAddress checks the bindAddress of a provider's configuration.
func ValidateBindAddress(bindAddress string, path *field.Path) field.ErrorList {
	if _, err := NewHost(bindAddress, nil); err != nil {
		return field.ErrorList{field.Invalid(path, bindAddress, "must be a unicast IP address without a zone")}
	}
	return nil
}

// Check refuses a spec that no driver can honour.
func (h Host) Check(spec provider.Spec) error {
	for _, listener := range spec.Listeners {
		if err := checkProtocol(&spec, listener); err != nil {
			return err
		}
	}
	if spec.BackupSelector != nil && spec.FailsOpen() {
		return provider.Unsupported("spec.backupSelector: it cannot be combined with a Service's default health check")
	}
	// The parameters of a Service's binding are the Service's annotations, which are mostly meant for other controllers.
	if len(spec.Parameters) > 0 && spec.Service == nil {
		return provider.Unsupported("spec.parameters: this provider takes none")
	}
	if spec.Service != nil && spec.Service.ExternalTrafficPolicy == v1alpha1.ExternalTrafficPolicyLocal && spec.Service.HealthCheckNodePort == 0 {
		return provider.Unsupported("spec.service.healthCheckNodePort: with externalTrafficPolicy Local, this provider needs it to tell which Nodes have the Service's pods")
	}
	for _, address := range spec.Addresses {
		address = address.Unmap()
		if address != *h.bind.Load() && !slices.Contains(spec.Floating, address) && !slices.ContainsFunc(h.allowed, func(p netip.Prefix) bool { return p.Contains(address) }) {
			return provider.NotAllowed("spec.addresses: this provider listens on %s, and its operator has not allowed %s", h.bind.Load(), address)
		}
	}
	return checkOwnSockets(spec.Listeners, h.addresses(spec))
}

func checkProtocol(spec *provider.Spec, listener provider.Listener) error {
	const tcpOnly = "spec.%s: it works only for TCP, and port %d is UDP; give each protocol a binding of its own"
	switch {
	case listener.Protocol == v1alpha1.ProtocolTCP:
	case listener.Protocol != v1alpha1.ProtocolUDP:
		return provider.Unsupported("spec.ports: port %d is %s, and this provider carries only TCP and UDP", listener.Port, listener.Protocol)
	case ptr.Deref(spec.ProxyProtocol, false):
		return provider.Unsupported(tcpOnly, "proxyProtocol", listener.Port)
	case spec.MaxConnectionsPerBackend != nil:
		return provider.Unsupported(tcpOnly, "maxConnectionsPerBackend", listener.Port)
	}
	return nil
}

// addresses returns the addresses that a balancer listens on, each once.
func (h Host) addresses(spec provider.Spec) []netip.Addr {
	if len(spec.Addresses) == 0 {
		return []netip.Addr{*h.bind.Load()}
	}
	var addresses []netip.Addr
	for _, address := range spec.Addresses {
		if !slices.Contains(addresses, address.Unmap()) {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}
