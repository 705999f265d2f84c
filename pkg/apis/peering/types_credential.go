package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Credential records that a machine has joined, under the namespace and name of its PeerEndpoint.
type Credential struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   CredentialSpec
	Status CredentialStatus
}

// CredentialSpec is a joined machine's role, key and limits.
type CredentialSpec struct {
	Role       CredentialRole
	Provider   string
	KeyHash    string
	Limits     PeerLimits
	Invitation string
	InviteTime metav1.MicroTime
	JoinTime   metav1.MicroTime
}

// CredentialStatus describes a joined machine's newest certificate.
type CredentialStatus struct {
	ExpirationTime *metav1.Time
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// CredentialList is a list of Credentials.
type CredentialList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []Credential
}
