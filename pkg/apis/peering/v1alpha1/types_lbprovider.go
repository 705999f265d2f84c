package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// +genclient
// +genclient:nonNamespaced
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBProvider is a group of balancer hosts that bindings can name in
// spec.provider. Its hosts are those that have joined it, and each runs all its
// balancers. The providers of the server's own configuration appear as read-only
// LBProviders, with the label peering.peer-apiserver.io/mirror. An LBProvider
// cannot be deleted while it has bindings.
type LBProvider struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata. The name is a DNS label.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec says who may use the provider, and for what.
	// +optional
	Spec LBProviderSpec `json:"spec,omitempty" protobuf:"bytes,2,opt,name=spec"`

	// status shows the provider's hosts and addresses.
	// +optional
	Status LBProviderStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// LBProviderSpec says who may use a provider, and for what.
type LBProviderSpec struct {
	// default makes this the provider of new bindings that name none, unless the
	// server's configuration names a default. If several have it, the oldest wins.
	// +optional
	Default bool `json:"default,omitempty" protobuf:"varint,1,opt,name=default"`

	// loadBalancerClass makes the provider serve the host cluster's LoadBalancer
	// Services of this class, such as example.com/edge.
	// +optional
	LoadBalancerClass string `json:"loadBalancerClass,omitempty" protobuf:"bytes,2,opt,name=loadBalancerClass"`

	// allow limits what bindings may ask of the provider. A balancer that a
	// narrowed list no longer admits goes on serving, and its binding says so.
	// +optional
	Allow ProviderAllow `json:"allow,omitzero" protobuf:"bytes,3,opt,name=allow"`

	// addresses is the pool from which each binding gets an address of its own. An entry
	// is an IP, a range such as 192.0.2.100-192.0.2.120, or a CIDR. At most 256
	// entries. With no pool, balancers listen on each host's own address.
	// +listType=atomic
	// +optional
	Addresses []string `json:"addresses,omitempty" protobuf:"bytes,4,rep,name=addresses"`

	// announce is how the hosts draw the traffic for the pool's addresses: Layer2 or
	// Routed. Unset announces nothing, and leaves that to another program.
	// +optional
	Announce AnnounceMode `json:"announce,omitempty" protobuf:"bytes,5,opt,name=announce,casttype=AnnounceMode"`
}

// AnnounceMode says how balancer hosts draw the traffic for an address.
// +enum
type AnnounceMode string

// The ways to announce an address.
const (
	// AnnounceLayer2 has one host hold each address, and answer ARP or neighbour discovery for it.
	AnnounceLayer2 AnnounceMode = "Layer2"
	// AnnounceRouted has every healthy host hold every address, for a routing daemon to advertise.
	AnnounceRouted AnnounceMode = "Routed"
)

// ProviderAllow limits what bindings may ask of a provider. A list that is left
// out allows everything, and an empty one nothing.
type ProviderAllow struct {
	// namespaces are those whose bindings may use the provider.
	// +listType=atomic
	// +optional
	Namespaces AllowedValues `json:"namespaces,omitzero" protobuf:"bytes,1,opt,name=namespaces"`

	// namespaceSelector must also match the binding's namespace. On a standalone
	// server, a namespace has only the label kubernetes.io/metadata.name.
	// +optional
	NamespaceSelector *metav1.LabelSelector `json:"namespaceSelector,omitempty" protobuf:"bytes,2,opt,name=namespaceSelector"`

	// ports are the numbers and ranges, such as 1024-9999, that a binding may listen on.
	// +listType=atomic
	// +optional
	Ports AllowedPorts `json:"ports,omitzero" protobuf:"bytes,3,opt,name=ports"`

	// addresses are the CIDRs that a binding's spec.addresses must be in.
	// +listType=atomic
	// +optional
	Addresses AllowedValues `json:"addresses,omitzero" protobuf:"bytes,4,opt,name=addresses"`

	// parameters are the keys that a binding's spec.parameters may have. A * stands for any text.
	// +listType=atomic
	// +optional
	Parameters AllowedValues `json:"parameters,omitzero" protobuf:"bytes,5,opt,name=parameters"`

	// nodeSelector set to false forbids a binding's spec.nodeSelector.
	// +optional
	NodeSelector *bool `json:"nodeSelector,omitempty" protobuf:"varint,6,opt,name=nodeSelector"`
}

// AllowedValues is an allow list. Nil allows everything, and an empty list nothing.
// It has a type of its own so that protobuf keeps that difference.
// +protobuf.nullable=true
// +protobuf.options.(gogoproto.goproto_stringer)=false
type AllowedValues []string

// AllowedPorts is like AllowedValues, for port numbers and ranges.
// +protobuf.nullable=true
// +protobuf.options.(gogoproto.goproto_stringer)=false
type AllowedPorts []intstr.IntOrString

// LBProviderStatus shows a provider's hosts and addresses.
type LBProviderStatus struct {
	// observedGeneration is the generation of the spec that the status reflects.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty" protobuf:"varint,1,opt,name=observedGeneration"`

	// default is true on the provider that a new binding gets if it names none.
	// +optional
	Default bool `json:"default,omitempty" protobuf:"varint,2,opt,name=default"`

	// hosts are the balancer hosts that have joined, in order of name.
	// +listType=map
	// +listMapKey=name
	// +optional
	Hosts []ProviderHost `json:"hosts,omitempty" protobuf:"bytes,3,rep,name=hosts"`

	// conditions has Ready, and Degraded while a host is failing, something is wrong
	// with the pool, or the allow list no longer admits a balancer. At most 16.
	// +listType=map
	// +listMapKey=type
	// +patchStrategy=merge
	// +patchMergeKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty" patchStrategy:"merge" patchMergeKey:"type" protobuf:"bytes,4,rep,name=conditions"`

	// pool shows the addresses that are in use, and how many are left. It is set if
	// the provider has a pool.
	// +optional
	Pool *PoolStatus `json:"pool,omitempty" protobuf:"bytes,5,opt,name=pool"`
}

// PoolStatus shows how a provider's pool is used.
type PoolStatus struct {
	// total is the number of addresses that the pool can give out. That leaves out the
	// hosts' own, and the network and broadcast addresses of their subnets. A number
	// too large for this field is shown as the largest that fits.
	// +optional
	Total int64 `json:"total" protobuf:"varint,1,opt,name=total"`

	// free is how many of those are not in use. At most 1024 can be in use at once,
	// and 256 of IPv6, however many are free.
	// +optional
	Free int64 `json:"free" protobuf:"varint,2,opt,name=free"`

	// addresses are those in use, in order.
	// +listType=atomic
	// +optional
	Addresses []PoolAddress `json:"addresses,omitempty" protobuf:"bytes,3,rep,name=addresses"`
}

// PoolAddress is an address of a pool that is in use.
type PoolAddress struct {
	// ip is the address.
	// +required
	IP string `json:"ip" protobuf:"bytes,1,opt,name=ip"`

	// holders are the hosts that have the address, in order of name: one with Layer2,
	// every healthy one with Routed, and none if spec.announce is unset.
	// +listType=atomic
	// +optional
	Holders []string `json:"holders,omitempty" protobuf:"bytes,2,rep,name=holders"`

	// reason says in one word what is wrong with the address, if anything is.
	// +optional
	Reason string `json:"reason,omitempty" protobuf:"bytes,3,opt,name=reason"`

	// message says more, in at most 1024 bytes.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,4,opt,name=message"`
}

// ProviderHost is one balancer host of a provider.
type ProviderHost struct {
	// name is that of the host's PeerEndpoint, in the namespace peer-system.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// address is the IP at which the server reaches the host.
	// +optional
	Address string `json:"address,omitempty" protobuf:"bytes,2,opt,name=address"`

	// ready is true while the host holds its lease, answers the server and is not drained.
	// +optional
	Ready bool `json:"ready,omitempty" protobuf:"varint,3,opt,name=ready"`

	// reason says in one word why the host is not ready.
	// +optional
	Reason string `json:"reason,omitempty" protobuf:"bytes,4,opt,name=reason"`

	// message says more, in at most 1024 bytes.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,5,opt,name=message"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBProviderList is a list of LBProviders.
type LBProviderList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the providers.
	Items []LBProvider `json:"items" protobuf:"bytes,2,rep,name=items"`
}
