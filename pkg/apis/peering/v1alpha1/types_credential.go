package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +genclient
// +genclient:noStatus
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Credential records that a machine has joined, under the namespace and name of
// its PeerEndpoint. It holds no secret. Only the server writes it. While it
// exists, no other key can join under that name. Deleting it frees the name, and
// does not shut the machine out: a Revocation does that.
type Credential struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec is the holder's role, key and limits.
	// +required
	Spec CredentialSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status describes the holder's newest certificate.
	// +optional
	Status CredentialStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// CredentialSpec is a joined machine's role, key and limits.
type CredentialSpec struct {
	// role is peer, balancer or replica. The Credential of a replica has the name
	// peer-apiserver-NAME.
	// +required
	Role CredentialRole `json:"role" protobuf:"bytes,1,opt,name=role,casttype=CredentialRole"`

	// provider is the LBProvider that a balancer host serves.
	// +optional
	Provider string `json:"provider,omitempty" protobuf:"bytes,2,opt,name=provider"`

	// keyHash is the SHA-256 of the machine's public key, in lower-case hexadecimal.
	// +required
	KeyHash string `json:"keyHash" protobuf:"bytes,3,opt,name=keyHash"`

	// limits are those of the invitation.
	// +optional
	Limits PeerLimits `json:"limits,omitempty" protobuf:"bytes,4,opt,name=limits"`

	// invitation names the Invitation that the machine used, which may be gone.
	// +optional
	Invitation string `json:"invitation,omitempty" protobuf:"bytes,5,opt,name=invitation"`

	// inviteTime is when that invitation was created.
	// +required
	InviteTime metav1.MicroTime `json:"inviteTime" protobuf:"bytes,6,opt,name=inviteTime"`

	// joinTime is when the machine joined.
	// +required
	JoinTime metav1.MicroTime `json:"joinTime" protobuf:"bytes,7,opt,name=joinTime"`
}

// CredentialStatus describes a joined machine's newest certificate.
type CredentialStatus struct {
	// expirationTime is when the certificate ends. The machine can still renew it
	// for 30 days after that. A replica has none, since it issues its own.
	// +optional
	ExpirationTime *metav1.Time `json:"expirationTime,omitempty" protobuf:"bytes,1,opt,name=expirationTime"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// CredentialList is a list of Credentials.
type CredentialList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the credentials.
	Items []Credential `json:"items" protobuf:"bytes,2,rep,name=items"`
}
