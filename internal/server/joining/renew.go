package joining

import (
	"context"
	"crypto/x509"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// renew signs a certificate that says the same as the one with which the caller has connected.
func (s *service) renew(ctx context.Context, c *call) (*join.Grant, error) {
	cert, role, err := s.verifyCaller(c)
	if err != nil {
		return nil, err
	}
	c.machine = cert.Subject.CommonName
	machine, err := pki.MachineOf(cert)
	if err != nil {
		return nil, refuse(join.ReasonNotRenewable, "only a certificate that was got by joining can be renewed")
	}
	if s.Revocations.Bars(role, machine.Namespace, machine.Name, machine.InviteTime) {
		return nil, refuse(join.ReasonRevoked, "the certificate of %s was revoked", c.machine)
	}
	claimed := credentialOf(machine, role, pki.KeyHash(cert.RawSubjectPublicKeyInfo))
	if err := s.limits.awaitRenewal(ctx, claimed.Spec.KeyHash); err != nil {
		return nil, err
	}
	grant := s.newGrant(role)
	return grant, retryRaces(ctx, func(ctx context.Context) error {
		stored, err := get[*peering.Credential](ctx, s.Credentials, machine.Namespace, machine.Name, fromEtcd)
		if err != nil {
			return err
		}
		if err := checkRenewable(claimed, stored, cert.NotAfter, time.Now()); err != nil {
			return err
		}
		if grant.Certificate, err = s.certify(claimed, cert.PublicKey); err != nil {
			return err
		}
		if err := s.putCredential(ctx, stored, claimed); err != nil {
			return err
		}
		if stored == nil || !stored.Spec.JoinTime.Equal(&claimed.Spec.JoinTime) {
			klog.FromContext(ctx).Info("Made a Credential again from its machine's certificate", "role", role, "machine", klog.KObj(claimed), "from", c.RemoteAddr, "keyHash", claimed.Spec.KeyHash)
		}
		return nil
	})
}

// verifyCaller returns the caller's certificate, whatever its dates. TLS has proved that the caller has its key.
func (s *service) verifyCaller(c *call) (*x509.Certificate, pki.Role, error) {
	if c.TLS != nil && len(c.TLS.PeerCertificates) > 0 {
		cert := c.TLS.PeerCertificates[0]
		for _, role := range []pki.Role{pki.PeerRole, pki.Balancer} {
			if !s.CAs[role].NamedAsIssuerOf(cert) {
				continue
			}
			options := x509.VerifyOptions{Roots: s.CAs[role].Pool(), CurrentTime: cert.NotAfter, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
			if _, err := cert.Verify(options); err == nil {
				return cert, role, nil
			}
		}
	}
	return nil, "", apierrors.NewUnauthorized("a renewal needs the certificate that this server gave the machine")
}

// checkRenewable compares what a certificate claims with the stored Credential, which may be nil.
// It goes by the certificate's own end, since after a restore the Credential's status is out of date.
func checkRenewable(claimed, stored *peering.Credential, end, now time.Time) error {
	expired := end.UTC().Format(time.RFC3339)
	switch {
	case stored != nil && supersedes(stored, claimed):
		return refuse(join.ReasonNotRenewable, "a later join has taken the name %s", claimed.Name)
	case now.After(end.Add(join.RenewalGrace)):
		return refuse(join.ReasonNotRenewable, "the certificate expired at %s, over %d days ago; %q frees its name",
			expired, join.RenewalGrace/(24*time.Hour), revokeCommand(claimed))
	case stored == nil && now.After(end):
		// A restore may have lost the Credential. But a deletion looks the same, and after the certificate's end it must be final.
		return refuse(join.ReasonNotRenewable, "the certificate expired at %s, and the server has no Credential for %s", expired, claimed.Name)
	}
	return nil
}

// supersedes is false for a stored Credential from an earlier join, which a restore can bring back.
func supersedes(stored, claimed *peering.Credential) bool {
	if stored.Spec.JoinTime.Equal(&claimed.Spec.JoinTime) {
		return stored.Spec.KeyHash != claimed.Spec.KeyHash
	}
	return claimed.Spec.JoinTime.Before(&stored.Spec.JoinTime)
}
