package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +genclient
// +genclient:nonNamespaced
// +genclient:onlyVerbs=get,list
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// ServerReplica is one replica of this server, as the replica that answers sees
// it now. It is not stored, so it can be read while etcd has no quorum, and cannot
// be written or watched. With the embedded etcd it has the name of its member, and
// otherwise that of its PeerEndpoint.
type ServerReplica struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// status is what is known of the replica.
	// +optional
	Status ServerReplicaStatus `json:"status,omitempty" protobuf:"bytes,2,opt,name=status"`
}

// ServerReplicaStatus is what is known of a replica.
type ServerReplicaStatus struct {
	// address is the host and port at which the other replicas reach its API.
	// +optional
	Address string `json:"address,omitempty" protobuf:"bytes,1,opt,name=address"`

	// version is its release. It is empty if the replica has no PeerEndpoint.
	// +optional
	Version string `json:"version,omitempty" protobuf:"bytes,2,opt,name=version"`

	// apiLevel says which features of the API it knows. It is 0 if the replica has
	// no PeerEndpoint.
	// +optional
	APILevel int32 `json:"apiLevel,omitempty" protobuf:"varint,3,opt,name=apiLevel"`

	// ready is true if it holds the lease of its PeerEndpoint, and its etcd is healthy.
	// +optional
	Ready bool `json:"ready" protobuf:"varint,4,opt,name=ready"`

	// leader is true if it runs the control loops.
	// +optional
	Leader bool `json:"leader,omitempty" protobuf:"varint,5,opt,name=leader"`

	// etcd describes its storage.
	// +optional
	Etcd ReplicaEtcd `json:"etcd,omitempty" protobuf:"bytes,6,opt,name=etcd"`

	// differences names the settings that all replicas should share, and in which
	// this one differs from most of those that run: a CA such as peer-ca, or the flag
	// provider-config, allowed-peer-cidrs or join-urls. In a tie, all differ.
	// +listType=set
	// +optional
	Differences []string `json:"differences,omitempty" protobuf:"bytes,7,rep,name=differences"`
}

// EtcdRole is a replica's part in etcd.
// +enum
type EtcdRole string

// The parts in etcd.
const (
	// EtcdRoleLeader is the voting member that leads etcd. It need not run the control loops.
	EtcdRoleLeader EtcdRole = "Leader"
	// EtcdRoleFollower is any other voting member.
	EtcdRoleFollower EtcdRole = "Follower"
	// EtcdRoleLearner is a member that is joining, and has no vote yet.
	EtcdRoleLearner EtcdRole = "Learner"
	// EtcdRoleExternal is a replica that uses --etcd-servers.
	EtcdRoleExternal EtcdRole = "External"
)

// ReplicaEtcd describes a replica's storage.
type ReplicaEtcd struct {
	// role is the replica's part in etcd.
	// +optional
	Role EtcdRole `json:"role,omitempty" protobuf:"bytes,1,opt,name=role,casttype=EtcdRole"`

	// healthy is true if its member can serve a read that needs a quorum. An
	// external etcd is read by the replica that answers.
	// +optional
	Healthy bool `json:"healthy" protobuf:"varint,2,opt,name=healthy"`

	// message says why it is not healthy, or that etcd is full.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,3,opt,name=message"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// ServerReplicaList is a list of ServerReplicas.
type ServerReplicaList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the replicas, in the order of their names.
	Items []ServerReplica `json:"items" protobuf:"bytes,2,rep,name=items"`
}
