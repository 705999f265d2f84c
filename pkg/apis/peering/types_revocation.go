package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Revocation refuses every certificate that has been issued so far to one role, namespace and name, and bars earlier invitations from that name.
type Revocation struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   RevocationSpec
	Status RevocationStatus
}

// RevocationSpec names the holder of some certificates.
type RevocationSpec struct {
	Role      CredentialRole
	Namespace string
	Name      string
}

// RevocationStatus says from when a revocation applies, and whether it has been carried out.
type RevocationStatus struct {
	RevocationTime *metav1.MicroTime
	RemovalTime    *metav1.Time
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// RevocationList is a list of Revocations.
type RevocationList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []Revocation
}
