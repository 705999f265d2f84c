package peering

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBProvider is a group of balancer hosts that bindings can name in spec.provider.
type LBProvider struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   LBProviderSpec
	Status LBProviderStatus
}

// LBProviderSpec says who may use a provider, and for what.
type LBProviderSpec struct {
	Default           bool
	LoadBalancerClass string
	Allow             ProviderAllow
	Addresses         []string
	Announce          AnnounceMode
}

// AnnounceMode says how balancer hosts draw the traffic for an address.
type AnnounceMode string

// The ways to announce an address.
const (
	AnnounceLayer2 AnnounceMode = "Layer2"
	AnnounceRouted AnnounceMode = "Routed"
)

// ProviderAllow limits what bindings may ask of a provider.
type ProviderAllow struct {
	Namespaces        AllowedValues
	NamespaceSelector *metav1.LabelSelector
	Ports             AllowedPorts
	Addresses         AllowedValues
	Parameters        AllowedValues
	NodeSelector      *bool
}

// AllowedValues is an allow list.
type AllowedValues []string

// AllowedPorts is like AllowedValues, for port numbers and ranges.
type AllowedPorts []intstr.IntOrString

// LBProviderStatus shows a provider's hosts and addresses.
type LBProviderStatus struct {
	ObservedGeneration int64
	Default            bool
	Hosts              []ProviderHost
	Conditions         []metav1.Condition
	Pool               *PoolStatus
}

// PoolStatus shows how a provider's pool is used.
type PoolStatus struct {
	Total     int64
	Free      int64
	Addresses []PoolAddress
}

// PoolAddress is an address of a pool that is in use.
type PoolAddress struct {
	IP      string
	Holders []string
	Reason  string
	Message string
}

// ProviderHost is one balancer host of a provider.
type ProviderHost struct {
	Name    string
	Address string
	Ready   bool
	Reason  string
	Message string
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBProviderList is a list of LBProviders.
type LBProviderList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []LBProvider
}
