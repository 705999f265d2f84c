package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerEndpoint is one member of a replicated service.
type PeerEndpoint struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   PeerEndpointSpec
	Status PeerEndpointStatus
}

// PeerEndpointSpec says where a peer listens and how its liveness is judged.
type PeerEndpointSpec struct {
	Addresses  []string
	Ports      []PeerPort
	Hostname   string
	Zone       string
	NodeName   string
	ProviderID string
	Version    string
	APIs       []PeerAPI
	Weight     *int32
	Drain      bool
	Lease      *LeasePolicy
	Probe      *Probe
}

// Protocol is a transport protocol. Unset means TCP, but is not defaulted: ports are atomic
// lists, in which a value that the user did not type is drift to kubectl apply and GitOps tools.
type Protocol string

// The transport protocols that a port can have.
const (
	ProtocolTCP  Protocol = "TCP"
	ProtocolUDP  Protocol = "UDP"
	ProtocolSCTP Protocol = "SCTP"
)

// PeerPort is a port that a peer listens on.
type PeerPort struct {
	Name     string
	Port     int32
	Protocol Protocol
}

// PeerAPI is one version of an API group that a peer serves.
type PeerAPI struct {
	Group     string
	Version   string
	Resources []string
}

// LeasePolicy says how often a peer must send heartbeats, and what becomes of its object when they end.
type LeasePolicy struct {
	DurationSeconds           int32
	DeleteAfterExpirySeconds  *int32
	DeleteAfterReleaseSeconds *int32
}

// PeerEndpointStatus has the evidence on a peer's liveness, and the conditions that follow from it.
type PeerEndpointStatus struct {
	ObservedGeneration int64
	Lease              *LeaseRecord
	Probe              *ProbeStatus
	Instance           *InstanceStatus
	Conditions         []metav1.Condition
	Flapping           *FlappingStatus
}

// FlappingStatus says how long a peer that flaps must be steadily ready before it is let back in.
type FlappingStatus struct {
	DelaySeconds int32
	EndTime      metav1.Time
}

// LeaseRecord is the last change to a peer's lease.
type LeaseRecord struct {
	Holder      string
	State       LeaseState
	Sequence    int64
	AcquireTime *metav1.MicroTime
	EndTime     *metav1.MicroTime
	Message     string
}

// InstanceStatus describes a peer's machine as its cloud sees it.
type InstanceStatus struct {
	Zone   string
	Region string
	Type   string
	Gone   bool
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerEndpointList is a list of PeerEndpoints.
type PeerEndpointList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []PeerEndpoint
}
