package auth

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
)

// Certificates recognises the clients of the server's own CAs, and refuses those that are revoked.
type Certificates struct {
	cas pki.Set
	// roles are those whose certificates are good as a client's.
	roles       []pki.Role
	revocations *revocation.List
	// verified knows nothing of revocation, which is checked for each request.
	verified *pki.VerifiedCache[*identity]
}

// identity is whose a verified certificate is.
type identity struct {
	user   user.Info
	holder revocation.Holder
}

// NewCertificates admits peers and joined balancer hosts, and on a standalone server admins and viewers too.
func NewCertificates(cas pki.Set, revocations *revocation.List, standalone bool) *Certificates {
	roles := []pki.Role{pki.PeerRole, pki.Balancer}
	if standalone {
		roles = append(roles, pki.Admin, pki.Viewer)
	}
	// These CAs change only at a restart, so a certificate stays verified until it expires.
	return &Certificates{cas: cas, roles: roles, revocations: revocations, verified: pki.NewVerifiedCache[*identity](math.MaxInt64, clock.RealClock{})}
}

// identify returns nil and no error unless the connection's certificate claims to be from one of the CAs.
func (c *Certificates) identify(connection *tls.ConnectionState) (*identity, error) {
	if connection == nil || len(connection.PeerCertificates) == 0 {
		return nil, nil
	}
	// These CAs sign no intermediates.
	leaf := connection.PeerCertificates[:1]
	var errs []error
	for _, role := range c.roles {
		if !c.cas[role].NamedAsIssuerOf(leaf[0]) {
			continue
		}
		id, err := c.verified.Verify(leaf, func() (*identity, error) { return c.verify(role, leaf) })
		if err == nil {
			return id, nil
		}
		errs = append(errs, fmt.Errorf("certificate of %q: %w", leaf[0].Subject.CommonName, err))
	}
	return nil, errors.Join(errs...)
}

func (c *Certificates) verify(role pki.Role, leaf []*x509.Certificate) (*identity, error) {
	options := x509.VerifyOptions{Roots: c.cas[role].Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if err := pki.VerifyChain(leaf, options); err != nil {
		return nil, err
	}
	info, err := certifiedUser(role, leaf[0])
	return &identity{user: info, holder: revocation.HolderOf(role, leaf[0])}, err
}

// orElse authenticates the certificates of the CAs, and leaves other callers to others. A revoked
// certificate is refused at once: asking the host cluster could only hide the reason.
func (c *Certificates) orElse(others authenticator.Request, standalone bool) authenticator.RequestFunc {
	return func(req *http.Request) (*authenticator.Response, bool, error) {
		id, err := c.identify(req.TLS)
		switch {
		case id != nil:
			if err := c.revocations.Refuses(id.holder); err != nil {
				return nil, false, err
			}
			return &authenticator.Response{User: id.user}, true, nil
		case err == nil:
			return others.AuthenticateRequest(req)
		case !standalone:
			// The caller may have a token too.
			if response, ok, _ := others.AuthenticateRequest(req); ok && response.User.GetName() != user.Anonymous {
				return response, true, nil
			}
		}
		return nil, false, err
	}
}

// AfterRevoked calls revoked, in a goroutine of its own, when the connection's certificate is
// revoked or if it is already. Call stop once that no longer matters.
func (c *Certificates) AfterRevoked(connection *tls.ConnectionState, revoked func(error)) (stop func()) {
	id, _ := c.identify(connection)
	if id == nil {
		return func() {}
	}
	return c.revocations.AfterRevoked(id.holder, revoked)
}

// EndWhenRevoked cancels a request in progress, such as a watch or a write whose body is slow to
// come, when its certificate is revoked. It belongs inside the handler chain, and outside rerouting.
func (c *Certificates) EndWhenRevoked(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		ctx, cancel := context.WithCancelCause(req.Context())
		defer cancel(nil)
		defer c.AfterRevoked(req.TLS, cancel)()
		api.ServeHTTP(w, req.WithContext(ctx))
	})
}
