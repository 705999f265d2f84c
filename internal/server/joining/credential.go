package joining

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// machineOf returns what the certificate of a Credential's holder says.
func machineOf(credential *peering.Credential) (pki.Machine, error) {
	spec := credential.Spec
	var cidrs []netip.Prefix
	for _, text := range spec.Limits.CIDRs {
		prefix, err := cidr.Parse(text)
		if err != nil {
			return pki.Machine{}, fmt.Errorf("the limits of invitation %s: %w", spec.Invitation, err)
		}
		cidrs = append(cidrs, prefix)
	}
	return pki.Machine{
		Namespace: credential.Namespace, Name: credential.Name, Provider: spec.Provider,
		Labels: spec.Limits.Labels, CIDRs: cidrs, MaxWeight: spec.Limits.MaxWeight,
		Invitation: spec.Invitation, InviteTime: spec.InviteTime.UTC(), JoinTime: spec.JoinTime.UTC(),
	}, nil
}

// credentialOf is the reverse of machineOf.
func credentialOf(machine pki.Machine, role pki.Role, keyHash string) *peering.Credential {
	limits := peering.PeerLimits{Labels: machine.Labels, MaxWeight: machine.MaxWeight}
	for _, prefix := range machine.CIDRs {
		limits.CIDRs = append(limits.CIDRs, prefix.String())
	}
	return &peering.Credential{
		ObjectMeta: metav1.ObjectMeta{Namespace: machine.Namespace, Name: machine.Name},
		Spec: peering.CredentialSpec{
			Role: peering.CredentialRole(role), Provider: machine.Provider, KeyHash: keyHash, Limits: limits,
			Invitation: machine.Invitation, InviteTime: metav1.NewMicroTime(machine.InviteTime), JoinTime: metav1.NewMicroTime(machine.JoinTime),
		},
	}
}

// certify signs a certificate for a Credential's holder, and notes its end in the Credential. A replica
// gets none, since it issues its own.
func (s *service) certify(credential *peering.Credential, key crypto.PublicKey) (string, error) {
	if credential.Spec.Role == peering.CredentialRoleReplica {
		return "", nil
	}
	machine, err := machineOf(credential)
	if err != nil {
		return "", err
	}
	signed, err := s.CAs[pki.Role(credential.Spec.Role)].Certify(machine.Subject(), key, s.Lifetime)
	var certs []*x509.Certificate
	if err == nil {
		certs, err = certutil.ParseCertsPEM(signed)
	}
	if err != nil {
		return "", err
	}
	credential.Status.ExpirationTime = &metav1.Time{Time: certs[0].NotAfter}
	return string(signed), nil
}

// inForce returns a Credential unless it is nil, or was revoked and has yet to be removed.
func (s *service) inForce(credential *peering.Credential) *peering.Credential {
	if credential == nil || s.Revocations.Bars(pki.Role(credential.Spec.Role), credential.Namespace, credential.Name, credential.Spec.InviteTime.Time) {
		return nil
	}
	return credential
}
