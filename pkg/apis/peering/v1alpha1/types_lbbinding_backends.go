package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// LBBindingBackends is the body of an LBBinding's backends subresource: where
// its traffic goes at this moment. The leader asks the balancer for each GET, and
// stores nothing.
type LBBindingBackends struct {
	metav1.TypeMeta `json:",inline"`
	// metadata carries the name and namespace of the binding.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// backends has each peer or Node that the binding selects, and any other that
	// still has open connections, in order of name.
	// +listType=atomic
	// +optional
	Backends []BackendStatus `json:"backends,omitempty" protobuf:"bytes,2,rep,name=backends"`
}

// BackendStatus is one peer or Node as a balancer sees it.
type BackendStatus struct {
	// name is the name of the PeerEndpoint or Node.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// node is true for a Node, and false for a peer.
	// +optional
	Node bool `json:"node,omitempty" protobuf:"varint,2,opt,name=node"`

	// addresses are the backend's IPs, the preferred one first.
	// +listType=atomic
	// +optional
	Addresses []string `json:"addresses,omitempty" protobuf:"bytes,3,rep,name=addresses"`

	// ready is true if the backend gets new connections, on at least one balancer
	// host. These are the backends that the binding's status.backends.ready counts.
	// +optional
	Ready bool `json:"ready" protobuf:"varint,4,opt,name=ready"`

	// reason is one CamelCase word for why the backend is not ready, such as Draining
	// or ChecksFailing. A ready backend has one only if it is a lost peer that
	// onLivenessLoss keeps, or a Node while all fail a Service's default check.
	// +optional
	Reason string `json:"reason,omitempty" protobuf:"bytes,5,opt,name=reason"`

	// message explains the reason.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,6,opt,name=message"`

	// check is the verdict of the balancer's health check. Where balancer hosts
	// differ, it is the best of theirs. It is unset if none reports one.
	// +optional
	Check CheckVerdict `json:"check,omitempty" protobuf:"bytes,7,opt,name=check,casttype=CheckVerdict"`

	// connections is the number that are open, on all balancer hosts that report.
	// It is unset if none does.
	// +optional
	Connections *int32 `json:"connections,omitempty" protobuf:"varint,8,opt,name=connections"`

	// drainWaitsFor says what this binding's part in the peer's drain is waiting for.
	// It is unset if there is no drain, or that part is over.
	// +optional
	DrainWaitsFor string `json:"drainWaitsFor,omitempty" protobuf:"bytes,9,opt,name=drainWaitsFor"`

	// hosts has what each balancer host says of the backend.
	// +listType=atomic
	// +optional
	Hosts []BackendOnHost `json:"hosts,omitempty" protobuf:"bytes,10,rep,name=hosts"`
}

// BackendOnHost is what one balancer host says of a backend.
type BackendOnHost struct {
	// name is the balancer host's. It is unset for a balancer inside the server.
	// +optional
	Name string `json:"name,omitempty" protobuf:"bytes,1,opt,name=name"`

	// check is the verdict of this host's health check. It is unset if the host does
	// not report one.
	// +optional
	Check CheckVerdict `json:"check,omitempty" protobuf:"bytes,2,opt,name=check,casttype=CheckVerdict"`

	// message says why the check fails, or why there is no report.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,3,opt,name=message"`

	// connections is the number that are open. It is unset if the host does not report.
	// +optional
	Connections *int32 `json:"connections,omitempty" protobuf:"varint,4,opt,name=connections"`
}

// CheckVerdict is what a balancer's own health check says of a backend.
// +enum
type CheckVerdict string

// The verdicts of a balancer's health check.
const (
	// CheckPassing lets the backend have new connections.
	CheckPassing CheckVerdict = "Passing"
	// CheckUnchecked lets it have them too. There is no health check, or one was added
	// while the backend had traffic and has yet to give a verdict.
	CheckUnchecked CheckVerdict = "Unchecked"
	// CheckPending keeps a new backend out until its first pass.
	CheckPending CheckVerdict = "Pending"
	// CheckFailing keeps the backend out.
	CheckFailing CheckVerdict = "Failing"
)
