package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// ServerReplica is one replica of this server, as the replica that answers sees it now.
type ServerReplica struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Status ServerReplicaStatus
}

// ServerReplicaStatus is what is known of a replica.
type ServerReplicaStatus struct {
	Address     string
	Version     string
	APILevel    int32
	Ready       bool
	Leader      bool
	Etcd        ReplicaEtcd
	Differences []string
}

// EtcdRole is a replica's part in etcd.
type EtcdRole string

// The parts in etcd.
const (
	EtcdRoleLeader   EtcdRole = "Leader"
	EtcdRoleFollower EtcdRole = "Follower"
	EtcdRoleLearner  EtcdRole = "Learner"
	EtcdRoleExternal EtcdRole = "External"
)

// ReplicaEtcd describes a replica's storage.
type ReplicaEtcd struct {
	Role    EtcdRole
	Healthy bool
	Message string
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// ServerReplicaList is a list of ServerReplicas.
type ServerReplicaList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []ServerReplica
}
