package binding

import (
	"cmp"
	"net/netip"
	"strings"

	"github.com/google/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// idSpace and the derivation below can never change: every balancer would be made anew.
var idSpace = uuid.NewSHA1(uuid.NameSpaceDNS, []byte(v1alpha1.GroupName))

func refOf(clusterName, namespace, name string) provider.Ref {
	id := uuid.NewSHA1(idSpace, []byte(strings.Join([]string{clusterName, namespace, name}, "/")))
	return provider.Ref{ID: id.String(), Namespace: namespace, Name: name}
}

// providerSpec parses a spec that has passed validation.
func providerSpec(in *v1alpha1.LBBindingSpec) provider.Spec {
	spec := provider.Spec{
		Addresses:           parseAddresses(in.Addresses),
		SessionAffinity:     in.SessionAffinity,
		Algorithm:           in.Algorithm,
		ProxyProtocol:       in.ProxyProtocol,
		HealthCheck:         in.HealthCheck,
		IdleTimeoutSeconds:  in.IdleTimeoutSeconds,
		DrainTimeoutSeconds: in.DrainTimeoutSeconds,
		Parameters:          in.Parameters,
		Service:             in.Service,
	}
	for _, port := range in.Ports {
		spec.Listeners = append(spec.Listeners, provider.Listener{
			Name: port.Name, Port: uint16(port.Port), Protocol: cmp.Or(port.Protocol, v1alpha1.ProtocolTCP), TargetPort: port.TargetPort,
		})
	}
	for _, text := range in.SourceRanges {
		// A range that did not parse stays in as one that admits nobody, since an empty list admits all.
		prefix, _ := cidr.Parse(text)
		spec.SourceRanges = append(spec.SourceRanges, prefix)
	}
	return spec
}

func parseAddresses(texts []string) []netip.Addr {
	var addresses []netip.Addr
	for _, text := range texts {
		if address, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}
