package provider

import (
	"net/netip"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Ref identifies a balancer.
type Ref struct {
	// ID is a UUID derived from the cluster's name and the two fields below. Two Refs with the
	// same ID are the same balancer.
	ID string `json:"id"`

	// Namespace and Name are those of the binding.
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Balancer is the complete desired state of a load balancer.
type Balancer struct {
	Ref  `json:",inline"`
	Spec Spec `json:"spec"`

	// Backends is sorted by name. If Backend.TargetPort finds no port for one of the
	// listeners, skip that backend with v1alpha1.ReasonNoTargetPort.
	Backends []Backend `json:"backends,omitempty"`
}

// Spec is the parsed form of the LBBindingSpec fields that concern a provider. The fields have
// the same meaning as there, and a zero value leaves the choice to the provider. The server
// clears the host bits of SourceRanges, and never uses IPv4-mapped IPv6 addresses.
type Spec struct {
	Listeners           []Listener               `json:"listeners"`
	Addresses           []netip.Addr             `json:"addresses,omitempty"`
	SourceRanges        []netip.Prefix           `json:"sourceRanges,omitempty"`
	SessionAffinity     v1alpha1.SessionAffinity `json:"sessionAffinity,omitempty"`
	Algorithm           v1alpha1.Algorithm       `json:"algorithm,omitempty"`
	ProxyProtocol       *bool                    `json:"proxyProtocol,omitempty"`
	HealthCheck         *v1alpha1.Probe          `json:"healthCheck,omitempty"`
	IdleTimeoutSeconds  *int32                   `json:"idleTimeoutSeconds,omitempty"`
	DrainTimeoutSeconds *int32                   `json:"drainTimeoutSeconds,omitempty"`
	Parameters          map[string]string        `json:"parameters,omitempty"`
	Service             *v1alpha1.ServiceOrigin  `json:"service,omitempty"`

	// BackupSelector says that there can be standbys. A provider need not evaluate it: Backend.Standby has the result.
	BackupSelector *metav1.LabelSelector `json:"backupSelector,omitempty"`
	// MaxConnectionsPerBackend applies to each listener on each machine. Further clients wait for up to QueueTimeout.
	MaxConnectionsPerBackend *int32 `json:"maxConnectionsPerBackend,omitempty"`

	// Floating are those of Addresses that are from an LBProvider's pool. A balancer listens on
	// them whether or not its machine has them now. Only joined balancer hosts are given any.
	Floating []netip.Addr `json:"floating,omitempty"`
}

// DrainTimeout is how long a backend that is not Ready keeps its connections.
func (s *Spec) DrainTimeout() time.Duration {
	if s.DrainTimeoutSeconds == nil {
		return DefaultDrainTimeout
	}
	return time.Duration(*s.DrainTimeoutSeconds) * time.Second
}

// Listener is a port of the balancer. Its Protocol is always set.
type Listener struct {
	Name     string            `json:"name,omitempty"`
	Port     uint16            `json:"port"`
	Protocol v1alpha1.Protocol `json:"protocol"`

	// TargetPort is resolved for each backend by Backend.TargetPort.
	TargetPort *intstr.IntOrString `json:"targetPort,omitempty"`
}

// BackendState says whether a backend gets new connections, and if not, why.
type BackendState string

// The states of a backend.
const (
	// BackendReady gets new connections.
	BackendReady BackendState = "Ready"
	// BackendNotReady gets none, and may be dead.
	BackendNotReady BackendState = "NotReady"
	// BackendDraining gets none, and is leaving on purpose.
	BackendDraining BackendState = "Draining"
)

// Backend is a peer or a Node that a balancer sends traffic to. Balancers with the same
// selector may share one slice of backends.
type Backend struct {
	// Name is that of the PeerEndpoint or Node.
	Name  string       `json:"name"`
	State BackendState `json:"state"`

	// Weight is from 0 to 256. A backend of weight 0 gets no new connections, and
	// keeps its open ones for as long as it is Ready.
	Weight int32 `json:"weight"`

	// Addresses has at most one address of each family, the preferred one first.
	Addresses []netip.Addr `json:"addresses"`
	// Ports each have their Protocol set, unlike those of a PeerEndpoint.
	Ports []v1alpha1.PeerPort `json:"ports,omitempty"`

	Hostname   string `json:"hostname,omitempty"`
	Zone       string `json:"zone,omitempty"`
	NodeName   string `json:"nodeName,omitempty"`
	ProviderID string `json:"providerID,omitempty"`

	// Node is true if the backend is the Node called Name, and not a peer.
	Node bool `json:"node,omitempty"`

	// Standby is true if Spec.BackupSelector matches the backend. It then gets new connections only while no other backend does.
	Standby bool `json:"standby,omitempty"`
}

// TargetPort returns the backend's port for a listener's connections, and false
// if it has none.
func (b *Backend) TargetPort(l Listener) (uint16, bool) {
	if l.TargetPort != nil {
		return b.Port(*l.TargetPort, l.Protocol)
	}
	if port, ok := b.namedPort(l.Name, l.Protocol); ok {
		return port, true
	}
	if len(b.Ports) == 1 {
		return b.namedPort(b.Ports[0].Name, l.Protocol)
	}
	return l.Port, true
}

// Port resolves a number, a quoted number, or the name of one of the backend's ports.
func (b *Backend) Port(port intstr.IntOrString, protocol v1alpha1.Protocol) (uint16, bool) {
	if port.Type == intstr.Int {
		return portNumber(port.IntVal)
	}
	if number, err := strconv.ParseUint(port.StrVal, 10, 16); err == nil {
		return uint16(number), number != 0
	}
	return b.namedPort(port.StrVal, protocol)
}

func (b *Backend) namedPort(name string, protocol v1alpha1.Protocol) (uint16, bool) {
	for _, port := range b.Ports {
		if port.Name == name && port.Protocol == protocol {
			return portNumber(port.Port)
		}
	}
	return 0, false
}

func portNumber(number int32) (uint16, bool) {
	if number < 1 || number > 65535 {
		return 0, false
	}
	return uint16(number), true
}
