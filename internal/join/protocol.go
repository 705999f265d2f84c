// Package join is how a machine gets its first certificate with a token, and renews it with its key.
// It has the token, the two calls and their client. internal/server/joining answers the calls.
package join

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// ServerName is what a joined machine asks for in every TLS handshake. The server answers it with a
// certificate from its own serving CA, followed by that CA's, whatever --tls-cert-file says.
const ServerName = "machines.peer-apiserver.io"

// Both calls are POSTs, and answer with a Grant in JSON or a metav1.Status.
const (
	// PathJoin takes a Request.
	PathJoin = "/machines/v1/join"
	// PathRenew takes no body. The machine presents its last certificate, which may have expired.
	PathRenew = "/machines/v1/renew"
)

// RenewalGrace is how long after its end a certificate can still be renewed.
const RenewalGrace = 30 * 24 * time.Hour

// Request asks to join.
type Request struct {
	// Role, Namespace, Invitation and Secret come from the token.
	Role       v1alpha1.CredentialRole `json:"role"`
	Namespace  string                  `json:"namespace"`
	Invitation string                  `json:"invitation"`
	Secret     string                  `json:"secret"`
	// Name is the one that the machine wants.
	Name string `json:"name"`
	// CSR is a certificate request in DER. Only its key and its signature count.
	CSR []byte `json:"csr"`
	// Replica is set for that role.
	Replica ReplicaRequest `json:"replica,omitzero"`
}

// Grant is a certificate, and what the machine needs to use it. Certificates are in PEM.
type Grant struct {
	Certificate string `json:"certificate"`
	// ServerCA verifies ServerName.
	ServerCA string `json:"serverCA"`
	// ReplicaCA verifies the replicas that call a balancer host. Peers do not get it.
	ReplicaCA string `json:"replicaCA,omitempty"`
	// ServerURLs replace those that the machine has. A replica that does not yet know the others sends none.
	ServerURLs []string `json:"serverURLs"`
	// Replica is what a replica gets in place of a certificate.
	Replica *ReplicaGrant `json:"replica,omitempty"`
}

// The reasons of the refusals that no retry can cure.
const (
	// ReasonUnknownToken does not tell a wrong secret from an invitation that does not exist.
	ReasonUnknownToken metav1.StatusReason = "UnknownToken"

	// Only a caller with the right secret gets the next five.

	ReasonTokenExpired   metav1.StatusReason = "TokenExpired"
	ReasonTokenUsedUp    metav1.StatusReason = "TokenUsedUp"
	ReasonWrongRole      metav1.StatusReason = "WrongRole"
	ReasonNameNotAllowed metav1.StatusReason = "NameNotAllowed"
	// ReasonNameTaken means that another key has the name, or that someone has declared such a peer.
	ReasonNameTaken metav1.StatusReason = "NameTaken"

	// ReasonRevoked means that the certificate, or the invitation for this name, is older than a Revocation.
	ReasonRevoked metav1.StatusReason = "Revoked"
	// ReasonNotRenewable means that the machine must join again: it was off for too long, or has lost its name.
	ReasonNotRenewable metav1.StatusReason = "NotRenewable"
)
