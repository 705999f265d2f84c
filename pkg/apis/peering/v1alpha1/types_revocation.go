package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +genclient
// +genclient:nonNamespaced
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Revocation refuses every certificate that has been issued so far to one role,
// namespace and name, and bars earlier invitations from that name. It acts on
// every replica and on open connections, and takes a peer out of its balancers.
// It stays in force until it is deleted. "kubectl peering revoke" makes one.
// A replica is removed from the embedded etcd instead: its CAs stay valid.
type Revocation struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec says whose certificates are refused. It cannot be changed.
	// +required
	Spec RevocationSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status says from when it applies. Only the server writes it.
	// +optional
	Status RevocationStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// RevocationSpec names the holder of some certificates.
type RevocationSpec struct {
	// role is that of the certificates.
	// +required
	Role CredentialRole `json:"role" protobuf:"bytes,1,opt,name=role,casttype=CredentialRole"`

	// namespace is the peer's. It is required for that role, and forbidden for the others.
	// +optional
	Namespace string `json:"namespace,omitempty" protobuf:"bytes,2,opt,name=namespace"`

	// name is the name under which the holder joined, or was issued its certificate.
	// +required
	Name string `json:"name" protobuf:"bytes,3,opt,name=name"`
}

// RevocationStatus says from when a revocation applies, and whether it has been carried out.
type RevocationStatus struct {
	// revocationTime is when the revocation was created, or when the machine was
	// invited if a wrong clock made that later. Certificates and invitations from
	// after it are not affected.
	// +optional
	RevocationTime *metav1.MicroTime `json:"revocationTime,omitempty" protobuf:"bytes,1,opt,name=revocationTime"`

	// removalTime is when the holder's PeerEndpoint and Credential were found to be
	// gone, or a replica's member of etcd. It is unset until then. The certificates
	// are refused either way.
	// +optional
	RemovalTime *metav1.Time `json:"removalTime,omitempty" protobuf:"bytes,2,opt,name=removalTime"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// RevocationList is a list of Revocations.
type RevocationList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the revocations.
	Items []Revocation `json:"items" protobuf:"bytes,2,rep,name=items"`
}
