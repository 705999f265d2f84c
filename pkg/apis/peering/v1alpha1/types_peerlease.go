package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerLease is the body of a PeerEndpoint's lease subresource. POST sends a
// heartbeat; GET shows the holder and the time left. A heartbeat that repeats
// the last one writes nothing to storage.
type PeerLease struct {
	metav1.TypeMeta `json:",inline"`
	// metadata carries the name and namespace of the peer.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec is the heartbeat.
	// +required
	Spec PeerLeaseSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status is filled in by the server.
	// +optional
	Status PeerLeaseStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// LeaseState is what the holder of a lease says of its peer.
// +enum
type LeaseState string

// The states that a heartbeat can report.
const (
	// LeaseStateReady asks for traffic.
	LeaseStateReady LeaseState = "Ready"
	// LeaseStateNotReady keeps the lease but asks for no new connections.
	LeaseStateNotReady LeaseState = "NotReady"
	// LeaseStateDraining announces a planned stop, and starts a drain.
	LeaseStateDraining LeaseState = "Draining"
	// LeaseStateReleased gives the lease up.
	LeaseStateReleased LeaseState = "Released"
)

// PeerLeaseSpec is one heartbeat.
type PeerLeaseSpec struct {
	// holder identifies the sending process, and should be random for each start.
	// The recorded holder may renew, also after a lapse, and so may anyone while
	// none is recorded. At most 128 printable ASCII characters.
	// +required
	Holder string `json:"holder" protobuf:"bytes,1,opt,name=holder"`

	// state is the peer's own view of itself. Defaults to Ready.
	// +default="Ready"
	// +optional
	State LeaseState `json:"state,omitempty" protobuf:"bytes,2,opt,name=state,casttype=LeaseState"`

	// takeOver displaces another holder, or one that has released; without it the
	// answer to those is 409 Conflict. A process sets it until its first success.
	// +optional
	TakeOver bool `json:"takeOver,omitempty" protobuf:"varint,3,opt,name=takeOver"`

	// sequence orders the heartbeats of one holder, which raises it with each
	// change of state. A heartbeat with a lower one than is stored arrived late
	// and is refused. Unset skips this check.
	// +optional
	Sequence int64 `json:"sequence,omitempty" protobuf:"varint,4,opt,name=sequence"`

	// message says why the state is NotReady, in at most 1024 bytes. It shows in the
	// peer's Ready condition. A new message costs a write, so keep it steady.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,5,opt,name=message"`
}

// PeerLeaseStatus tells how long a lease lasts.
type PeerLeaseStatus struct {
	// durationSeconds is how long each heartbeat lasts. Renew at a third of it. The
	// answer to a flapping peer that waits to be let back in gives less than the
	// lease really lasts, so that the peer asks again soon.
	// +optional
	DurationSeconds int32 `json:"durationSeconds,omitempty" protobuf:"varint,1,opt,name=durationSeconds"`

	// remainingSeconds is the time left without another heartbeat: 0 if the lease
	// is not held. While a stream holds the lease, it is the whole duration.
	// +optional
	RemainingSeconds int32 `json:"remainingSeconds" protobuf:"varint,2,opt,name=remainingSeconds"`

	// streamOffered is true in the answer to a heartbeat if the holder may go on
	// with a lease stream, at the same URL. It is never true through an APIService.
	// +optional
	StreamOffered bool `json:"streamOffered,omitempty" protobuf:"varint,3,opt,name=streamOffered"`

	// servers is set in the answer to a heartbeat of a machine that has joined.
	// +optional
	Servers *LeaseServers `json:"servers,omitempty" protobuf:"bytes,4,opt,name=servers"`
}

// LeaseServers says where a machine that has joined can reach the server now.
type LeaseServers struct {
	// urls replace those that the machine has.
	// +listType=atomic
	// +required
	URLs []string `json:"urls" protobuf:"bytes,1,rep,name=urls"`
}
