package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// +genclient
// +genclient:method=GetBackends,verb=get,subresource=backends,result=LBBindingBackends
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBinding is a load balancer over the PeerEndpoints of its namespace that match
// a selector. The server keeps the balancer's backends in step with the Ready
// peers, and reports its address in status.
type LBBinding struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata. The balancer's identity follows
	// from the namespace and name, so a restored binding adopts its balancer.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec is the balancer that is wanted. A setting that the provider cannot
	// honour turns the Accepted condition False; it is never ignored.
	// +required
	Spec LBBindingSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status is the balancer as it was last seen.
	// +optional
	Status LBBindingStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// LBBindingSpec describes a load balancer and selects its backends.
type LBBindingSpec struct {
	// provider names the provider that runs the balancer, in at most 63 characters.
	// "kubectl get lbproviders" lists them. The server fills in its default; after
	// that it cannot change.
	// +optional
	Provider string `json:"provider,omitempty" protobuf:"bytes,1,opt,name=provider"`

	// peerSelector chooses the backends among the PeerEndpoints of this namespace;
	// an empty selector takes them all. Set either this or nodeSelector. At most
	// 64 labels and 64 expressions of 256 values each.
	// +optional
	PeerSelector *metav1.LabelSelector `json:"peerSelector,omitempty" protobuf:"bytes,2,opt,name=peerSelector"`

	// nodeSelector chooses the backends among the Nodes of the host cluster, within
	// the bounds of peerSelector. Nodes that are being deleted, scaled down, or
	// labelled node.kubernetes.io/exclude-from-external-load-balancers are left out.
	// +optional
	NodeSelector *metav1.LabelSelector `json:"nodeSelector,omitempty" protobuf:"bytes,3,opt,name=nodeSelector"`

	// ports are the ports that the balancer listens on: from 1 to 100.
	// +listType=atomic
	// +required
	Ports []BindingPort `json:"ports" protobuf:"bytes,4,rep,name=ports"`

	// addresses are the IPs that the balancer should listen on, at most 8. Unset
	// leaves the choice to the provider, which takes them from its pool if it has one.
	// Bindings of one namespace may share an address of a pool by naming it.
	// +listType=atomic
	// +optional
	Addresses []string `json:"addresses,omitempty" protobuf:"bytes,5,rep,name=addresses"`

	// sourceRanges admits only clients within these CIDRs, at most 256. Unset
	// admits everyone.
	// +listType=atomic
	// +optional
	SourceRanges []string `json:"sourceRanges,omitempty" protobuf:"bytes,6,rep,name=sourceRanges"`

	// sessionAffinity set to ClientIP sends all connections from one address to one
	// backend. Unset leaves it to the provider.
	// +optional
	SessionAffinity SessionAffinity `json:"sessionAffinity,omitempty" protobuf:"bytes,7,opt,name=sessionAffinity,casttype=SessionAffinity"`

	// algorithm picks the backend for a new connection. Unset leaves it to the
	// provider: RoundRobin for proxy and haproxy.
	// +optional
	Algorithm Algorithm `json:"algorithm,omitempty" protobuf:"bytes,8,opt,name=algorithm,casttype=Algorithm"`

	// proxyProtocol starts each backend connection with a PROXY protocol version 2
	// header that gives the client's address. Unset leaves it to the provider.
	// +optional
	ProxyProtocol *bool `json:"proxyProtocol,omitempty" protobuf:"varint,9,opt,name=proxyProtocol"`

	// healthCheck is run by the balancer itself, so it works while peer-apiserver is
	// down. A backend gets no connection before its first pass. One that fails it
	// loses its open connections, unless it is draining.
	// +optional
	HealthCheck *Probe `json:"healthCheck,omitempty" protobuf:"bytes,10,opt,name=healthCheck"`

	// idleTimeoutSeconds closes a connection that has been silent this long, from 1
	// to 604800 (a week). Unset leaves it to the provider: proxy and haproxy have no
	// timeout, since watches and database sessions are long and quiet.
	// +optional
	IdleTimeoutSeconds *int32 `json:"idleTimeoutSeconds,omitempty" protobuf:"varint,11,opt,name=idleTimeoutSeconds"`

	// drainTimeoutSeconds is how long a backend that is no longer Ready, or no
	// longer selected, keeps its open connections: from 0 to 86400. Unset leaves it
	// to the provider: 30 for proxy and haproxy.
	// +optional
	DrainTimeoutSeconds *int32 `json:"drainTimeoutSeconds,omitempty" protobuf:"varint,12,opt,name=drainTimeoutSeconds"`

	// onLivenessLoss says what to do with lost peers: those whose lease has expired or
	// whose probe gets no answer. The fault may be in the monitoring and not in the
	// peer. Defaults to KeepBackends.
	// +default="KeepBackends"
	// +optional
	OnLivenessLoss LivenessLossPolicy `json:"onLivenessLoss,omitempty" protobuf:"bytes,13,opt,name=onLivenessLoss,casttype=LivenessLossPolicy"`

	// deletionPolicy says what becomes of the balancer when this binding is
	// deleted. Defaults to Delete.
	// +default="Delete"
	// +optional
	DeletionPolicy DeletionPolicy `json:"deletionPolicy,omitempty" protobuf:"bytes,14,opt,name=deletionPolicy,casttype=DeletionPolicy"`

	// parameters are settings particular to the provider; a cloud gets them as
	// Service annotations. Keys have the form of annotation keys. At most 256
	// entries and 256 KiB in all.
	// +optional
	Parameters map[string]string `json:"parameters,omitempty" protobuf:"bytes,15,rep,name=parameters"`

	// service is set on bindings that the server makes for Services of type
	// LoadBalancer. Only the server may set it, or change the spec of such a binding.
	// +optional
	Service *ServiceOrigin `json:"service,omitempty" protobuf:"bytes,16,opt,name=service"`

	// backupSelector marks some of the selected peers or Nodes as standbys, within the
	// bounds of peerSelector. A standby gets new connections only while no other backend
	// does, as each balancer host sees it, and keeps those that it has when another returns.
	// +optional
	BackupSelector *metav1.LabelSelector `json:"backupSelector,omitempty" protobuf:"bytes,17,opt,name=backupSelector"`

	// maxConnectionsPerBackend limits the connections that each balancer host has open to
	// each backend through each port, from 1 to 1000000. A client for which no backend has
	// room waits for up to 10 seconds, and is then closed. Unset means no limit.
	// +optional
	MaxConnectionsPerBackend *int32 `json:"maxConnectionsPerBackend,omitempty" protobuf:"varint,18,opt,name=maxConnectionsPerBackend"`
}

// BindingPort is a port that a balancer listens on.
type BindingPort struct {
	// name tells the ports apart, as a DNS label of at most 63 characters. A lone
	// port needs none.
	// +optional
	Name string `json:"name,omitempty" protobuf:"bytes,1,opt,name=name"`

	// port is the number that clients connect to, from 1 to 65535.
	// +required
	Port int32 `json:"port" protobuf:"varint,2,opt,name=port"`

	// targetPort is where connections go on each backend: the name of one of the
	// peer's ports, or a number. Unset means the peer's port with this port's name,
	// or else its only port, or else the same number as port.
	// +optional
	TargetPort *intstr.IntOrString `json:"targetPort,omitempty" protobuf:"bytes,3,opt,name=targetPort"`

	// protocol is the transport that is balanced. Unset means TCP.
	// +optional
	Protocol Protocol `json:"protocol,omitempty" protobuf:"bytes,4,opt,name=protocol,casttype=Protocol"`
}

// SessionAffinity says whether a client keeps to one backend.
// +enum
type SessionAffinity string

// The kinds of session affinity.
const (
	// SessionAffinityNone balances every connection anew.
	SessionAffinityNone SessionAffinity = "None"
	// SessionAffinityClientIP keeps a client address on one backend while that is Ready.
	SessionAffinityClientIP SessionAffinity = "ClientIP"
)

// Algorithm picks the backend for a new connection.
// +enum
type Algorithm string

// The balancing algorithms.
const (
	// AlgorithmRoundRobin takes the backends in turn, by weight.
	AlgorithmRoundRobin Algorithm = "RoundRobin"
	// AlgorithmLeastConnections takes the backend with the fewest open connections for its weight.
	AlgorithmLeastConnections Algorithm = "LeastConnections"
)

// LivenessLossPolicy says what a balancer does with peers that are lost.
// +enum
type LivenessLossPolicy string

// The liveness loss policies.
const (
	// LivenessLossKeepBackends takes a lost peer out, unless every monitored peer is lost.
	// Then it goes on sending to those that were lost last, and sets Degraded.
	LivenessLossKeepBackends LivenessLossPolicy = "KeepBackends"
	// LivenessLossRemoveBackends takes a lost peer out, even if that leaves no ready backend.
	LivenessLossRemoveBackends LivenessLossPolicy = "RemoveBackends"
	// LivenessLossTrustHealthCheck goes on sending to a lost peer while it passes the
	// binding's healthCheck, which must be set.
	LivenessLossTrustHealthCheck LivenessLossPolicy = "TrustHealthCheck"
)

// DeletionPolicy says whether a balancer outlives its binding.
// +enum
type DeletionPolicy string

// The deletion policies.
const (
	// DeletionPolicyDelete removes the balancer before the binding goes.
	DeletionPolicyDelete DeletionPolicy = "Delete"
	// DeletionPolicyRetain leaves the balancer as it is, for a binding of the same name to adopt.
	DeletionPolicyRetain DeletionPolicy = "Retain"
)

// ServiceOrigin identifies the Service that a binding stands for, and carries the
// settings that only a Service has. It stays in appliedSpec, so the balancer can
// be removed even after the Service is gone.
type ServiceOrigin struct {
	// name is the Service's name in the binding's namespace, of at most 63 characters.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// uid is the Service's UID, from which clouds name their balancers. At most 64
	// characters.
	// +required
	UID types.UID `json:"uid" protobuf:"bytes,2,opt,name=uid,casttype=k8s.io/apimachinery/pkg/types.UID"`

	// externalTrafficPolicy is the Service's: Cluster or Local.
	// +optional
	ExternalTrafficPolicy ExternalTrafficPolicy `json:"externalTrafficPolicy,omitempty" protobuf:"bytes,3,opt,name=externalTrafficPolicy,casttype=ExternalTrafficPolicy"`

	// healthCheckNodePort is where a Node tells whether it has local endpoints.
	// +optional
	HealthCheckNodePort int32 `json:"healthCheckNodePort,omitempty" protobuf:"varint,4,opt,name=healthCheckNodePort"`

	// ipFamilies are the Service's: IPv4, IPv6 or both, the primary first.
	// +listType=atomic
	// +optional
	IPFamilies []IPFamily `json:"ipFamilies,omitempty" protobuf:"bytes,5,rep,name=ipFamilies,casttype=IPFamily"`

	// sessionAffinityTimeoutSeconds is how long ClientIP affinity lasts, up to 86400.
	// +optional
	SessionAffinityTimeoutSeconds *int32 `json:"sessionAffinityTimeoutSeconds,omitempty" protobuf:"varint,6,opt,name=sessionAffinityTimeoutSeconds"`

	// specHash changes with the rest of the Service's spec, so that the cloud hears
	// of every edit. At most 64 characters.
	// +optional
	SpecHash string `json:"specHash,omitempty" protobuf:"bytes,7,opt,name=specHash"`

	// defaultHealthCheck says that the binding's healthCheck is the server's default
	// for Nodes, and not the user's choice. A Node that fails it keeps its open
	// connections, and while no Node passes it, all of them get new ones.
	// +optional
	DefaultHealthCheck bool `json:"defaultHealthCheck,omitempty" protobuf:"varint,8,opt,name=defaultHealthCheck"`
}

// ExternalTrafficPolicy says which Nodes carry the traffic of a Service.
// +enum
type ExternalTrafficPolicy string

// The external traffic policies of a Service.
const (
	// ExternalTrafficPolicyCluster lets any Node take a connection.
	ExternalTrafficPolicyCluster ExternalTrafficPolicy = "Cluster"
	// ExternalTrafficPolicyLocal lets only the Nodes that run the Service's pods take one.
	ExternalTrafficPolicyLocal ExternalTrafficPolicy = "Local"
)

// IPFamily is a version of IP.
// +enum
type IPFamily string

// The IP families.
const (
	// IPFamilyIPv4 is IP version 4.
	IPFamilyIPv4 IPFamily = "IPv4"
	// IPFamilyIPv6 is IP version 6.
	IPFamilyIPv6 IPFamily = "IPv6"
)

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBindingList is a list of LBBindings.
type LBBindingList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the bindings.
	Items []LBBinding `json:"items" protobuf:"bytes,2,rep,name=items"`
}
