package peering

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// Invitation lets machines join with a token, as peers of its namespace, the balancer hosts of an LBProvider, or replicas.
type Invitation struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   InvitationSpec
	Status InvitationStatus
}

// CredentialRole is what a certificate is good for.
type CredentialRole string

// The roles. Machines can be invited as the first three.
const (
	CredentialRolePeer     CredentialRole = "peer"
	CredentialRoleBalancer CredentialRole = "balancer"
	CredentialRoleReplica  CredentialRole = "replica"
	CredentialRoleAdmin    CredentialRole = "admin"
	CredentialRoleViewer   CredentialRole = "viewer"
)

// InvitationSpec says who may join, and with what limits.
type InvitationSpec struct {
	Role       CredentialRole
	Provider   string
	SecretHash string
	Uses       int32
	TTLSeconds int32
	NamePrefix string
	Limits     PeerLimits
}

// PeerLimits says what a joined machine may put in its PeerEndpoint.
type PeerLimits struct {
	Labels    map[string]string
	CIDRs     []string
	MaxWeight int32
}

// InvitationStatus has the rest of the token, and counts its uses.
type InvitationStatus struct {
	ServerURLs     []string
	CAHash         string
	InviteTime     *metav1.MicroTime
	ExpirationTime *metav1.Time
	Used           int32
	Pending        []PendingJoin
}

// PendingJoin is a machine that has taken a use of an invitation.
type PendingJoin struct {
	Name    string
	KeyHash string
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// InvitationList is a list of Invitations.
type InvitationList struct {
	metav1.TypeMeta
	metav1.ListMeta
	Items []Invitation
}
