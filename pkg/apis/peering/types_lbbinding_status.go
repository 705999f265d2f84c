package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// LBBindingStatus is a load balancer as it was last seen.
type LBBindingStatus struct {
	ObservedGeneration int64
	LoadBalancerID     string
	AppliedSpec        *LBBindingSpec
	Ingress            []Ingress
	Backends           *BackendCounts
	Skipped            []SkippedBackend
	Conditions         []metav1.Condition
	Addresses          []string
}

// Ingress is a place where clients reach a balancer.
type Ingress struct {
	IP       string
	Hostname string
	IPMode   IPMode
	Ports    []IngressPort
}

// IPMode says how packets that are sent to a balancer's IP reach a backend.
type IPMode string

// The modes of a balancer's IP.
const (
	IPModeVIP   IPMode = "VIP"
	IPModeProxy IPMode = "Proxy"
)

// IngressPort is a cloud's report on one port of a balancer.
type IngressPort struct {
	Port     int32
	Protocol Protocol
	Error    string
}

// BackendCounts counts a balancer's backends.
type BackendCounts struct {
	Total    int32
	Ready    int32
	Draining int32
	Failing  int32
}

// SkippedBackend is a selected peer or node that a balancer cannot use.
type SkippedBackend struct {
	Name    string
	Reason  string
	Message string
}
