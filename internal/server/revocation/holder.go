package revocation

import (
	"crypto/x509"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// target is what a Revocation names.
type target struct {
	role pki.Role
	// namespace is empty for all roles but peers.
	namespace, name string
}

func newTarget(role pki.Role, namespace, name string) target {
	if role != pki.PeerRole {
		namespace = ""
	}
	return target{role, namespace, name}
}

func (t target) String() string { return string(t.role) + "/" + t.namespace + "/" + t.name }

func targetOf(r *v1alpha1.Revocation) target {
	if r.Spec.Role == v1alpha1.CredentialRoleReplica {
		return newTarget(pki.Replica, "", join.ReplicaPrefix+r.Spec.Name) // the name of its Credential
	}
	return newTarget(pki.Role(r.Spec.Role), r.Spec.Namespace, r.Spec.Name)
}

// Holder is the owner of a certificate, as far as a Revocation is concerned.
type Holder struct {
	target
	// since is when a joined machine was invited, or else when the certificate was issued.
	since time.Time
}

// HolderOf reads a certificate of the role's CA. It does not verify it.
func HolderOf(role pki.Role, cert *x509.Certificate) Holder {
	if machine, err := pki.MachineOf(cert); err == nil {
		return Holder{newTarget(role, machine.Namespace, machine.Name), machine.InviteTime}
	}
	if peer, err := pki.PeerOf(cert); err == nil && role == pki.PeerRole {
		return Holder{newTarget(role, peer.Namespace, peer.Name), pki.IssueTime(cert)}
	}
	return Holder{newTarget(role, "", cert.Subject.CommonName), pki.IssueTime(cert)}
}
