package peering

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBinding is a load balancer over the PeerEndpoints of its namespace that match a selector.
type LBBinding struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   LBBindingSpec
	Status LBBindingStatus
}

// LBBindingSpec describes a load balancer and selects its backends.
type LBBindingSpec struct {
	Provider            string
	PeerSelector        *metav1.LabelSelector
	NodeSelector        *metav1.LabelSelector
	Ports               []BindingPort
	Addresses           []string
	SourceRanges        []string
	SessionAffinity     SessionAffinity
	Algorithm           Algorithm
	ProxyProtocol       *bool
	HealthCheck         *Probe
	IdleTimeoutSeconds  *int32
	DrainTimeoutSeconds *int32
	OnLivenessLoss      LivenessLossPolicy
	DeletionPolicy      DeletionPolicy
	Parameters          map[string]string
	Service             *ServiceOrigin

	BackupSelector           *metav1.LabelSelector
	MaxConnectionsPerBackend *int32
}

// BindingPort is a port that a balancer listens on.
type BindingPort struct {
	Name       string
	Port       int32
	TargetPort *intstr.IntOrString
	Protocol   Protocol
}

// SessionAffinity says whether a client keeps to one backend.
type SessionAffinity string

// The kinds of session affinity.
const (
	SessionAffinityNone     SessionAffinity = "None"
	SessionAffinityClientIP SessionAffinity = "ClientIP"
)

// Algorithm picks the backend for a new connection.
type Algorithm string

// The balancing algorithms.
const (
	AlgorithmRoundRobin       Algorithm = "RoundRobin"
	AlgorithmLeastConnections Algorithm = "LeastConnections"
)

// LivenessLossPolicy says what a balancer does when all its monitored peers are lost.
type LivenessLossPolicy string

// The answers to a loss of all peers.
const (
	LivenessLossKeepBackends     LivenessLossPolicy = "KeepBackends"
	LivenessLossRemoveBackends   LivenessLossPolicy = "RemoveBackends"
	LivenessLossTrustHealthCheck LivenessLossPolicy = "TrustHealthCheck"
)

// DeletionPolicy says whether a balancer outlives its binding.
type DeletionPolicy string

// The fates of a balancer whose binding is deleted.
const (
	DeletionPolicyDelete DeletionPolicy = "Delete"
	DeletionPolicyRetain DeletionPolicy = "Retain"
)

// ServiceOrigin identifies the Service that a binding stands for, and carries the settings that only a Service has.
type ServiceOrigin struct {
	Name                          string
	UID                           types.UID
	ExternalTrafficPolicy         ExternalTrafficPolicy
	HealthCheckNodePort           int32
	IPFamilies                    []IPFamily
	SessionAffinityTimeoutSeconds *int32
	SpecHash                      string
	DefaultHealthCheck            bool
}

// ExternalTrafficPolicy says which Nodes carry the traffic of a Service.
type ExternalTrafficPolicy string

// The external traffic policies of a Service.
const (
	ExternalTrafficPolicyCluster ExternalTrafficPolicy = "Cluster"
	ExternalTrafficPolicyLocal   ExternalTrafficPolicy = "Local"
)

// IPFamily is a version of IP.
type IPFamily string

// The IP families.
const (
	IPFamilyIPv4 IPFamily = "IPv4"
	IPFamilyIPv6 IPFamily = "IPv6"
)

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBindingList is a list of LBBindings.
type LBBindingList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []LBBinding
}
