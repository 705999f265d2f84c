package probe

import (
	"testing"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func FuzzProbesAndProvidersResolveAnAcceptedPortAlike(f *testing.F) {
	for _, port := range []string{"pg", "80", "65535", "65536", "0", "080", "+80", "-80", "8e1", "0x50"} {
		f.Add(port, "pg")
		f.Add(port, port)
	}
	f.Fuzz(func(t *testing.T, text, name string) {
		port := intstr.FromString(text)
		peer := &peering.PeerEndpoint{Spec: peering.PeerEndpointSpec{
			Addresses: []string{"192.0.2.1"},
			Ports:     []peering.PeerPort{{Name: name, Port: 5432}},
			Probe:     &peering.Probe{TCPSocket: &peering.TCPSocketAction{Port: &port}},
		}}
		if len(validation.ValidatePeerEndpointUpdate(peer, peer, validation.PeerEndpointOptions{})) > 0 {
			return
		}
		ports := []v1alpha1.PeerPort{{Name: name, Port: 5432, Protocol: v1alpha1.ProtocolTCP}}
		probed, err := (&Target{Ports: ports}).resolve(&port)
		balanced, ok := (&provider.Backend{Ports: ports}).Port(port, v1alpha1.ProtocolTCP)
		if err != nil || !ok || probed != balanced || text == name && probed != 5432 {
			t.Errorf("a probe gets %d, %v; a provider gets %d, %v", probed, err, balanced, ok)
		}
	})
}
