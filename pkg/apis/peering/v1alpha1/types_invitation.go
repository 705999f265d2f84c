package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +genclient
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Invitation lets machines join with a token, as peers of its namespace, the
// balancer hosts of an LBProvider, or replicas. "kubectl peering invite" makes one
// and prints its token. Deleting it stops further joins, and does nothing to the
// machines that have joined.
type Invitation struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec says who may join, and with what limits. It cannot be changed.
	// +required
	Spec InvitationSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status has the rest of the token, and counts its uses. Only the server writes it.
	// +optional
	Status InvitationStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// CredentialRole is what a certificate is good for.
// +enum
type CredentialRole string

// The roles. Machines can be invited as the first three.
const (
	// CredentialRolePeer registers and renews one PeerEndpoint.
	CredentialRolePeer CredentialRole = "peer"
	// CredentialRoleBalancer is a balancer host.
	CredentialRoleBalancer CredentialRole = "balancer"
	// CredentialRoleReplica is a replica of a standalone server, and a member of its embedded etcd.
	CredentialRoleReplica CredentialRole = "replica"
	// CredentialRoleAdmin may do anything on a standalone server.
	CredentialRoleAdmin CredentialRole = "admin"
	// CredentialRoleViewer may read on a standalone server.
	CredentialRoleViewer CredentialRole = "viewer"
)

// InvitationSpec says who may join, and with what limits.
type InvitationSpec struct {
	// role is peer, balancer or replica. An invitation for the last two is in the
	// namespace peer-system.
	// +required
	Role CredentialRole `json:"role" protobuf:"bytes,1,opt,name=role,casttype=CredentialRole"`

	// provider is the LBProvider that balancer hosts will serve. It is required
	// for that role, and forbidden for the others.
	// +optional
	Provider string `json:"provider,omitempty" protobuf:"bytes,2,opt,name=provider"`

	// secretHash is the SHA-256 of the token's secret, in lower-case hexadecimal.
	// +required
	SecretHash string `json:"secretHash" protobuf:"bytes,3,opt,name=secretHash"`

	// uses is how many machines may join, from 1 to 100000. Defaults to 1.
	// +default=1
	// +optional
	Uses int32 `json:"uses,omitempty" protobuf:"varint,4,opt,name=uses"`

	// ttlSeconds is how long after its creation the invitation can be used, from 1
	// to 31536000 (a year). Defaults to 3600.
	// +default=3600
	// +optional
	TTLSeconds int32 `json:"ttlSeconds,omitempty" protobuf:"varint,5,opt,name=ttlSeconds"`

	// namePrefix is what the name of each machine must start with.
	// +optional
	NamePrefix string `json:"namePrefix,omitempty" protobuf:"bytes,6,opt,name=namePrefix"`

	// limits apply to every write by a machine that joins with this invitation.
	// A replica gets the CAs, so it can have none.
	// +optional
	Limits PeerLimits `json:"limits,omitempty" protobuf:"bytes,7,opt,name=limits"`
}

// PeerLimits says what a joined machine may put in its PeerEndpoint.
type PeerLimits struct {
	// labels are given to the PeerEndpoint. The machine can set no others.
	// +optional
	Labels map[string]string `json:"labels,omitempty" protobuf:"bytes,1,rep,name=labels"`

	// cidrs are the networks that its addresses must be in. At most 32. With none,
	// it may have any address that the server allows.
	// +listType=atomic
	// +optional
	CIDRs []string `json:"cidrs,omitempty" protobuf:"bytes,2,rep,name=cidrs"`

	// maxWeight is the highest weight that it may give itself, from 1 to 256.
	// Defaults to 1.
	// +default=1
	// +optional
	MaxWeight int32 `json:"maxWeight,omitempty" protobuf:"varint,3,opt,name=maxWeight"`
}

// InvitationStatus has the rest of the token, and counts its uses.
type InvitationStatus struct {
	// serverURLs are where machines reach the server, as of the invitation's creation.
	// +listType=atomic
	// +optional
	ServerURLs []string `json:"serverURLs,omitempty" protobuf:"bytes,1,rep,name=serverURLs"`

	// caHash is the SHA-256 of the public key of the server's CA, in lower-case
	// hexadecimal. A machine sends the secret only to a server of that CA.
	// +optional
	CAHash string `json:"caHash,omitempty" protobuf:"bytes,2,opt,name=caHash"`

	// inviteTime is when the invitation was created. A later Revocation bars it
	// from the revoked name.
	// +optional
	InviteTime *metav1.MicroTime `json:"inviteTime,omitempty" protobuf:"bytes,3,opt,name=inviteTime"`

	// expirationTime is when the invitation stops working.
	// +optional
	ExpirationTime *metav1.Time `json:"expirationTime,omitempty" protobuf:"bytes,4,opt,name=expirationTime"`

	// used is how many of spec.uses have been taken.
	// +optional
	Used int32 `json:"used,omitempty" protobuf:"varint,5,opt,name=used"`

	// pending lists the machines that have taken a use and may not have their
	// Credential yet, so that they can try again without taking another.
	// +listType=atomic
	// +optional
	Pending []PendingJoin `json:"pending,omitempty" protobuf:"bytes,6,rep,name=pending"`
}

// PendingJoin is a machine that has taken a use of an invitation.
type PendingJoin struct {
	// name is the name that the machine asked for.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// keyHash is the SHA-256 of its public key, in lower-case hexadecimal.
	// +required
	KeyHash string `json:"keyHash" protobuf:"bytes,2,opt,name=keyHash"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// InvitationList is a list of Invitations.
type InvitationList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the invitations.
	Items []Invitation `json:"items" protobuf:"bytes,2,rep,name=items"`
}
