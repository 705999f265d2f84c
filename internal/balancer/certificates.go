package balancer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"path/filepath"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// certificates are how this host proves itself to the server. It has both kinds while it moves
// from a provider of the server's file to an LBProvider.
type certificates struct {
	// issued is from --cert-dir, or nil.
	issued *protocol.Credentials
	// machine is nil unless the host has joined or has a token. It is set before the control port opens.
	machine *join.Machine
}

func openCertificates(ctx context.Context, c config) (certs *certificates, err error) {
	certs = &certificates{}
	if c.usesCertDir() {
		certs.issued, err = protocol.LoadCredentials(filepath.Join(c.certDir, "ca.crt"), filepath.Join(c.certDir, "tls.crt"), filepath.Join(c.certDir, "tls.key"))
		if err != nil {
			return certs, fmt.Errorf("--cert-dir: %w; `peer-apiserver issue balancer` makes these files", err)
		}
	}
	if !c.joins {
		return certs, nil
	}
	certs.machine, err = openMachine(ctx, c)
	switch {
	case err == nil:
	case c.bootstraps && (c.join.Token == "" || c.hasDataPlaneState()):
		// member.joinWhileServing tries again, and says why.
	case !join.HasJoined(c.stateDir) || certs.issued == nil && !c.hasDataPlaneState():
		return certs, usageError{err}
	default:
		klog.FromContext(ctx).Error(err, "Cannot act as a joined host; serving the stored balancers")
	}
	return certs, nil
}

func openMachine(ctx context.Context, c config) (*join.Machine, error) {
	return join.Open(ctx, join.Config{Flags: c.join, Dir: c.stateDir, Role: v1alpha1.CredentialRoleBalancer, Name: c.name})
}

func (c *certificates) close() {
	if c.machine != nil {
		c.machine.Close()
	}
}

func (c *certificates) identity() (_ pki.Machine, joined bool) {
	if c.machine == nil {
		return pki.Machine{}, false
	}
	return c.machine.Identity()
}

func (c *certificates) joined() bool {
	_, joined := c.identity()
	return joined
}

// tlsConfig chooses by the name that the caller asks for. Only an LBProvider asks for that of a joined host.
func (c *certificates) tlsConfig(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	identity, joined := c.identity()
	switch {
	case joined && (c.issued == nil || hello.ServerName == pki.BalancerServerName(identity.Provider, identity.Name)):
		return protocol.NewCredentials(c.machine.ReplicaCA, c.machine.Certificate).Config(), nil
	case c.issued != nil:
		return c.issued.Config(), nil
	}
	return nil, errors.New("this host has not joined")
}
