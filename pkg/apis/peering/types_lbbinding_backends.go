package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBindingBackends is the body of an LBBinding's backends subresource.
type LBBindingBackends struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Backends []BackendStatus
}

// BackendStatus is one peer or Node as a balancer sees it.
type BackendStatus struct {
	Name          string
	Node          bool
	Addresses     []string
	Ready         bool
	Reason        string
	Message       string
	Check         CheckVerdict
	Connections   *int32
	DrainWaitsFor string
	Hosts         []BackendOnHost
}

// BackendOnHost is what one balancer host says of a backend.
type BackendOnHost struct {
	Name        string
	Check       CheckVerdict
	Message     string
	Connections *int32
}

// CheckVerdict is what a balancer's own health check says of a backend.
type CheckVerdict string
