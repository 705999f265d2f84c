package joining

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"crypto/subtle"
	"crypto/x509"
	"encoding/json"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/bodylimit"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// maxRequestBytes is three times a request with the longest names and the largest key.
const maxRequestBytes = 8 << 10

// token is an invitation as a caller names it.
type token struct{ namespace, invitation, secretHash string }

// join checks all that a request can be refused for alone, and then hands it to a batch.
func (s *service) join(ctx context.Context, c *call) (*join.Grant, error) {
	body, err := bodylimit.Read(c.Request, "request to join", maxRequestBytes)
	if err != nil {
		return nil, err
	}
	var request join.Request
	if json.Unmarshal(body, &request) != nil {
		// The decoder's error can quote the body.
		return nil, apierrors.NewBadRequest("the body is not a request to join in JSON")
	}
	t := token{namespace: request.Namespace, invitation: request.Invitation, secretHash: join.HashSecret(request.Secret)}
	invitation, err := s.authenticate(ctx, t)
	if err != nil {
		return nil, err
	}
	if err := checkRoleAndName(invitation, request); err != nil {
		return nil, err
	}
	c.machine = request.Namespace + "/" + request.Name
	key, keyHash, err := keyOf(request.CSR)
	if err != nil {
		return nil, err
	}
	grant := s.newGrant(pki.Role(invitation.Spec.Role))
	a := &applicant{PendingJoin: peering.PendingJoin{Name: request.Name, KeyHash: keyHash}, key: key, from: c.RemoteAddr}
	if invitation.Spec.Role == peering.CredentialRoleReplica {
		grant.Replica, err = s.joinReplica(ctx, t, a, request.Replica)
	} else {
		grant.Certificate, err = s.apply(ctx, t, a)
	}
	return grant, err
}

// authenticate returns the token's invitation. A wrong secret and an unknown invitation take the same path.
func (s *service) authenticate(ctx context.Context, t token) (*peering.Invitation, error) {
	if len(validation.IsDNS1123Label(t.namespace)) > 0 || len(validation.IsDNS1123Label(t.invitation)) > 0 {
		return nil, errUnknownToken
	}
	if invitation, err := s.invitationOf(ctx, t, fromCache); err == nil {
		return invitation, nil
	}
	// The cache may not have a new invitation yet, and this refusal is final.
	if !s.limits.lookups.Allow() {
		return nil, errBusy
	}
	return s.invitationOf(ctx, t, fromEtcd)
}

func (s *service) invitationOf(ctx context.Context, t token, version string) (*peering.Invitation, error) {
	invitation, err := get[*peering.Invitation](ctx, s.Invitations, t.namespace, t.invitation, version)
	switch {
	case err != nil:
		return nil, err
	case invitation == nil || subtle.ConstantTimeCompare([]byte(invitation.Spec.SecretHash), []byte(t.secretHash)) != 1 || invitation.DeletionTimestamp != nil:
		return nil, errUnknownToken
	}
	return invitation, nil
}

// checkRoleAndName quotes nothing from the request, because its errors are logged.
func checkRoleAndName(invitation *peering.Invitation, request join.Request) error {
	spec := invitation.Spec
	isValid, kind := validation.IsDNS1123Subdomain, "a peer, so it is for peer-agent"
	switch spec.Role {
	case peering.CredentialRoleBalancer:
		isValid, kind = validation.IsDNS1123Label, "a balancer host, so it is for peer-balancer"
	case peering.CredentialRoleReplica:
		isValid, kind = validation.IsDNS1123Label, "a replica, so it is for peer-apiserver"
	}
	if string(request.Role) != string(spec.Role) {
		return refuse(join.ReasonWrongRole, "the token invites %s", kind)
	}
	if problems := isValid(request.Name); len(problems) > 0 {
		return refuse(join.ReasonNameNotAllowed, "this machine's name is not valid: %s", strings.Join(problems, "; "))
	}
	if !strings.HasPrefix(request.Name, spec.NamePrefix) {
		return refuse(join.ReasonNameNotAllowed, "the token allows only names that start with %q", spec.NamePrefix)
	}
	if err := auth.CheckJoinedName(invitation.Namespace, request.Name); err != nil && spec.Role != peering.CredentialRoleReplica {
		return refuse(join.ReasonNameNotAllowed, "%v", err)
	}
	return nil
}

// keyOf returns the key of a certificate request, and the hash that it will have in a certificate.
func keyOf(der []byte) (crypto.PublicKey, string, error) {
	csr, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, "", apierrors.NewBadRequest("csr is not a certificate request in DER")
	}
	if !isAcceptable(csr.PublicKey) {
		return nil, "", apierrors.NewBadRequest("the key must be ECDSA on P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits")
	}
	encoded, err := x509.MarshalPKIXPublicKey(csr.PublicKey)
	if err != nil || csr.CheckSignature() != nil {
		return nil, "", apierrors.NewBadRequest("the certificate request is not signed by its key")
	}
	return csr.PublicKey, pki.KeyHash(encoded), nil
}

// isAcceptable refuses weak keys, and those that would make each of the machine's handshakes costly.
func isAcceptable(key crypto.PublicKey) bool {
	switch key := key.(type) {
	case *ecdsa.PublicKey:
		return key.Curve == elliptic.P256() || key.Curve == elliptic.P384()
	case *rsa.PublicKey:
		return key.N.BitLen() >= 2048 && key.N.BitLen() <= 4096
	case ed25519.PublicKey:
		return true
	}
	return false
}
