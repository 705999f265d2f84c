package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// LBBindingStatus is a load balancer as it was last seen.
type LBBindingStatus struct {
	// observedGeneration is the generation of the spec that was last acted on, with
	// or without success.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty" protobuf:"varint,1,opt,name=observedGeneration"`

	// loadBalancerID is the name under which the provider keeps the balancer, of at
	// most 512 characters.
	// +optional
	LoadBalancerID string `json:"loadBalancerID,omitempty" protobuf:"bytes,2,opt,name=loadBalancerID"`

	// appliedSpec is the last spec that the provider applied. While a newer one is not
	// Accepted, the backends keep following this one.
	// +optional
	AppliedSpec *LBBindingSpec `json:"appliedSpec,omitempty" protobuf:"bytes,3,opt,name=appliedSpec"`

	// ingress lists where clients reach the balancer. At most 64 entries.
	// +listType=atomic
	// +optional
	Ingress []Ingress `json:"ingress,omitempty" protobuf:"bytes,4,rep,name=ingress"`

	// backends counts the balancer's backends.
	// +optional
	Backends *BackendCounts `json:"backends,omitempty" protobuf:"bytes,5,opt,name=backends"`

	// skipped names selected peers that the balancer cannot use, and why. It shows
	// the first 16 by name.
	// +listType=atomic
	// +optional
	Skipped []SkippedBackend `json:"skipped,omitempty" protobuf:"bytes,6,rep,name=skipped"`

	// conditions has Accepted (the provider can honour the whole spec), Programmed
	// (it has applied this generation) and Ready (programmed, with a ready backend), and
	// Degraded and Stalled while they are true. At most 16.
	// +listType=map
	// +listMapKey=type
	// +patchStrategy=merge
	// +patchMergeKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty" patchStrategy:"merge" patchMergeKey:"type" protobuf:"bytes,7,rep,name=conditions"`

	// addresses are the IPs that the binding has from its provider's pool. They are
	// recorded before the balancer is made, and stay for as long as it listens on them.
	// +listType=atomic
	// +optional
	Addresses []string `json:"addresses,omitempty" protobuf:"bytes,8,rep,name=addresses"`
}

// Ingress is a place where clients reach a balancer.
type Ingress struct {
	// ip is set for a balancer with a fixed address.
	// +optional
	IP string `json:"ip,omitempty" protobuf:"bytes,1,opt,name=ip"`

	// hostname is set for a balancer that is found through DNS. At most 253 characters.
	// +optional
	Hostname string `json:"hostname,omitempty" protobuf:"bytes,2,opt,name=hostname"`

	// ipMode means what it does in a Service's status: VIP if packets reach the
	// backend still addressed to ip, Proxy if not. The proxy and haproxy providers
	// set it, and so do some clouds.
	// +optional
	IPMode IPMode `json:"ipMode,omitempty" protobuf:"bytes,3,opt,name=ipMode,casttype=IPMode"`

	// ports is set by some clouds to report on each port. At most 100.
	// +listType=atomic
	// +optional
	Ports []IngressPort `json:"ports,omitempty" protobuf:"bytes,4,rep,name=ports"`
}

// IPMode says how packets that are sent to a balancer's IP reach a backend.
// +enum
type IPMode string

// The modes of a balancer's IP.
const (
	// IPModeVIP delivers packets still addressed to the balancer's IP.
	IPModeVIP IPMode = "VIP"
	// IPModeProxy delivers packets addressed to the backend.
	IPModeProxy IPMode = "Proxy"
)

// IngressPort is a cloud's report on one port of a balancer.
type IngressPort struct {
	// port is the number that clients connect to.
	// +required
	Port int32 `json:"port" protobuf:"varint,1,opt,name=port"`

	// protocol is the port's transport.
	// +required
	Protocol Protocol `json:"protocol" protobuf:"bytes,2,opt,name=protocol,casttype=Protocol"`

	// error is the cloud's code for a problem with the port, of at most 316 characters.
	// +optional
	Error string `json:"error,omitempty" protobuf:"bytes,3,opt,name=error"`
}

// BackendCounts counts a balancer's backends.
type BackendCounts struct {
	// total is the number of backends in any state, leaving out those skipped.
	// +optional
	Total int32 `json:"total" protobuf:"varint,1,opt,name=total"`

	// ready is the number that get new connections.
	// +optional
	Ready int32 `json:"ready" protobuf:"varint,2,opt,name=ready"`

	// draining is the number that are leaving on purpose.
	// +optional
	Draining int32 `json:"draining" protobuf:"varint,3,opt,name=draining"`

	// failing is the number of Ready peers or Nodes that fail the balancer's health
	// check. Some may be normal: a database's replicas fail a check for the primary.
	// +optional
	Failing int32 `json:"failing,omitempty" protobuf:"varint,4,opt,name=failing"`
}

// SkippedBackend is a selected peer or node that a balancer cannot use.
type SkippedBackend struct {
	// name is the name of the PeerEndpoint or Node.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// reason is one CamelCase word for programs, of at most 128 characters.
	// +required
	Reason string `json:"reason" protobuf:"bytes,2,opt,name=reason"`

	// message says what to change, in at most 1024 characters.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,3,opt,name=message"`
}
