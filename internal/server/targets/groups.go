package targets

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// prefix starts every label's name. Prometheus drops __meta_ labels after relabelling, so a peer's
// labels reach no series unless the scrape configuration copies them.
const prefix = "__meta_peer_"

// underscores replaces all the characters that a Kubernetes label's key may have and a Prometheus
// label's name may not.
var underscores = strings.NewReplacer(".", "_", "-", "_", "/", "_")

// group is Prometheus' target group. Each is for one port of one peer.
type group struct {
	// Targets has one HOST:PORT. It is empty if the peer lacks the port, so that Prometheus
	// scrapes nothing and a person can still see that the peer is selected.
	Targets []string          `json:"targets"`
	Labels  map[string]string `json:"labels"`
}

// groupsOf returns a group for each peer and each of the binding's ports, or for the one port given.
func groupsOf(binding *v1alpha1.LBBinding, peers []v1alpha1.PeerEndpoint, port *intstr.IntOrString) []group {
	standbys := convert.Standbys(&binding.Spec)
	listeners := convert.Spec(&binding.Spec).Listeners
	if port != nil {
		listeners = []provider.Listener{{Name: port.StrVal, Protocol: v1alpha1.ProtocolTCP, TargetPort: port}}
	}
	// Not nil, which would be encoded as null.
	groups := make([]group, 0, len(peers)*len(listeners))
	for i := range peers {
		peer := &peers[i]
		backend := &membership.ForPeer(peer).Backend
		common := peerLabels(peer, backend)
		common[prefix+"binding"] = binding.Name
		common[prefix+"standby"] = strconv.FormatBool(standbys.Matches(labels.Set(peer.Labels)))
		for _, listener := range listeners {
			groups = append(groups, groupFor(backend, listener, common))
		}
	}
	return groups
}

// groupFor uses only the preferred address, so that a dual-stack peer is not scraped twice.
func groupFor(backend *provider.Backend, listener provider.Listener, common map[string]string) group {
	g := group{Targets: []string{}, Labels: maps.Clone(common)}
	g.Labels[prefix+"port_name"] = listener.Name
	g.Labels[prefix+"port_protocol"] = string(listener.Protocol)
	if number, ok := backend.TargetPort(listener); ok && len(backend.Addresses) > 0 {
		g.Targets = append(g.Targets, netip.AddrPortFrom(backend.Addresses[0], number).String())
		g.Labels[prefix+"port_number"] = strconv.Itoa(int(number))
	}
	return g
}

func peerLabels(peer *v1alpha1.PeerEndpoint, backend *provider.Backend) map[string]string {
	out := map[string]string{
		prefix + "namespace": peer.Namespace,
		prefix + "name":      peer.Name,
		prefix + "zone":      backend.Zone,
		prefix + "version":   peer.Spec.Version,
		prefix + "ready":     strconv.FormatBool(backend.State == provider.BackendReady),
	}
	if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		out[prefix+"ready_reason"] = ready.Reason
	}
	for _, address := range backend.Addresses {
		if address.Is4() {
			out[prefix+"ipv4"] = address.String()
		} else {
			out[prefix+"ipv6"] = address.String()
		}
	}
	// Keys such as a.b and a-b get the same name. The first in byte order keeps it.
	for _, key := range slices.Sorted(maps.Keys(peer.Labels)) {
		name := underscores.Replace(key)
		if _, taken := out[prefix+"label_"+name]; !taken {
			out[prefix+"label_"+name] = peer.Labels[key]
			// Prometheus cannot tell an empty value from a missing label.
			out[prefix+"labelpresent_"+name] = "true"
		}
	}
	return out
}
