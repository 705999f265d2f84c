package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerLease is the body of a PeerEndpoint's lease subresource.
type PeerLease struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   PeerLeaseSpec
	Status PeerLeaseStatus
}

// LeaseState is what the holder of a lease says of its peer.
type LeaseState string

// The states that a heartbeat can report.
const (
	LeaseStateReady    LeaseState = "Ready"
	LeaseStateNotReady LeaseState = "NotReady"
	LeaseStateDraining LeaseState = "Draining"
	LeaseStateReleased LeaseState = "Released"
)

// PeerLeaseSpec is one heartbeat.
type PeerLeaseSpec struct {
	Holder   string
	State    LeaseState
	TakeOver bool
	Sequence int64
	Message  string
}

// PeerLeaseStatus tells how long a lease lasts.
type PeerLeaseStatus struct {
	DurationSeconds  int32
	RemainingSeconds int32
	StreamOffered    bool
	Servers          *LeaseServers
}

// LeaseServers says where a machine that has joined can reach the server now.
type LeaseServers struct {
	URLs []string
}
