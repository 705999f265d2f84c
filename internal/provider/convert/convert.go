// Package convert turns validated API objects into the form that providers take. The binding
// controller and peer-balancer's --bootstrap share it, so both make the same balancer of one manifest.
package convert

import (
	"cmp"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Spec converts a validated spec to the form that providers take. A setting
// of the balancer reaches the provider only if it is copied here.
func Spec(in *v1alpha1.LBBindingSpec) provider.Spec {
	spec := provider.Spec{
		Addresses:           Addresses(in.Addresses),
		SessionAffinity:     in.SessionAffinity,
		Algorithm:           in.Algorithm,
		ProxyProtocol:       in.ProxyProtocol,
		HealthCheck:         in.HealthCheck,
		IdleTimeoutSeconds:  in.IdleTimeoutSeconds,
		DrainTimeoutSeconds: in.DrainTimeoutSeconds,
		Parameters:          in.Parameters,
		Service:             in.Service,

		BackupSelector:           in.BackupSelector,
		MaxConnectionsPerBackend: in.MaxConnectionsPerBackend,
	}
	for _, port := range in.Ports {
		spec.Listeners = append(spec.Listeners, provider.Listener{
			Name: port.Name, Port: uint16(port.Port), Protocol: cmp.Or(port.Protocol, v1alpha1.ProtocolTCP), TargetPort: port.TargetPort,
		})
	}
	for _, text := range in.SourceRanges {
		// Keep a range that does not parse, as one that matches no client. Dropping
		// it could leave the list empty, which admits every client.
		prefix, _ := cidr.Parse(text)
		spec.SourceRanges = append(spec.SourceRanges, prefix)
	}
	return spec
}

// Standbys returns the selector of a validated spec's standbys, which matches nothing if it has none.
func Standbys(spec *v1alpha1.LBBindingSpec) labels.Selector {
	selector, err := metav1.LabelSelectorAsSelector(spec.BackupSelector)
	if err != nil {
		return labels.Nothing()
	}
	return selector
}

// Peer returns a peer's backend. It is NotReady, since only the caller can tell its state.
func Peer(peer *v1alpha1.PeerEndpoint) provider.Backend {
	spec := &peer.Spec
	backend := provider.Backend{
		Name: peer.Name, State: provider.BackendNotReady, Weight: ptr.Deref(spec.Weight, 1),
		Addresses: Addresses(spec.Addresses), Ports: slices.Clone(spec.Ports),
		Hostname: spec.Hostname, Zone: spec.Zone, NodeName: spec.NodeName, ProviderID: spec.ProviderID,
	}
	for i, port := range spec.Ports {
		backend.Ports[i].Protocol = cmp.Or(port.Protocol, v1alpha1.ProtocolTCP)
	}
	if instance := peer.Status.Instance; instance != nil {
		backend.Zone = cmp.Or(spec.Zone, instance.Zone)
	}
	return backend
}

// Addresses parses a list of addresses that has passed validation.
func Addresses(texts []string) []netip.Addr {
	var addresses []netip.Addr
	for _, text := range texts {
		if address, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}
