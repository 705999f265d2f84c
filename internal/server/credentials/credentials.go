// Package credentials opens the server's CAs, and writes the files that derive from them:
// its own certificates, admin.kubeconfig and access.json.
package credentials

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

const (
	// replicaServerName is the name in every replica's certificate. Replicas are
	// trusted as a group, because their addresses change.
	replicaServerName = "replica.peer-apiserver.io"

	adminKubeconfigLifetime = 365 * 24 * time.Hour
)

// Files are the credentials in a data directory.
type Files struct {
	// CAs do not change while the server runs.
	CAs pki.Set

	config *options.Config
	issued []*pki.Credential
}

// Open loads or creates the CAs, shares them through --ca-secret, and issues the server's own certificates.
func Open(ctx context.Context, config *options.Config) (*Files, error) {
	dir := datadir.PKI(config.DataDir)
	cas, err := pki.Open(dir, time.Now())
	if err != nil {
		return nil, fmt.Errorf("certificate authorities: %w", err)
	}
	if namespace, name, ok := strings.Cut(config.CASecret, "/"); ok {
		if cas, err = config.Host.ShareCAs(ctx, cas, namespace, name); err != nil {
			return nil, fmt.Errorf("--ca-secret %s: %w", config.CASecret, err)
		}
		// The issue command reads the CAs from the data directory, not from the Secret.
		if err := cas.Save(dir); err != nil {
			return nil, err
		}
	}
	f := &Files{CAs: cas, config: config}
	if config.ServingCertificates == nil {
		if err := f.issueToSelf(datadir.ServingCredential(config.DataDir), pki.Serving, pki.Subject{Name: "peer-apiserver", Hosts: config.ServingHosts()}); err != nil {
			return nil, err
		}
	}
	return f, f.issueToSelf(datadir.ReplicaCredential(config.DataDir), pki.Replica, pki.Subject{Name: replicaServerName, Hosts: []string{replicaServerName}, Client: true})
}

func (f *Files) issueToSelf(path string, role pki.Role, subject pki.Subject) error {
	return f.issue(&pki.Credential{Path: path, CA: f.CAs[role], Subject: subject, Lifetime: f.config.CertificateLifetime})
}

func (f *Files) issue(credential *pki.Credential) error {
	f.issued = append(f.issued, credential)
	return credential.Write()
}

// ServingCA returns the certificates with which clients verify the server.
func (f *Files) ServingCA() []byte {
	if f.config.ServingCertificates != nil {
		return f.config.ServingCertificates()
	}
	return f.CAs[pki.Serving].Cert
}

// WriteClientFiles writes what tells clients how to reach the server: access.json and, when
// standalone, admin.kubeconfig. Call it once, when the port is open and before KeepFresh.
func (f *Files) WriteClientFiles() error {
	config, url := f.config, f.config.LocalURL()
	if config.Standalone {
		if err := f.issue(&pki.Credential{
			Path:     datadir.AdminKubeconfig(config.DataDir),
			CA:       f.CAs[pki.Admin],
			Subject:  pki.Subject{Name: "admin", Client: true},
			Lifetime: adminKubeconfigLifetime,
			Encode:   func(pair pki.KeyPair) ([]byte, error) { return pki.Kubeconfig(url, f.ServingCA(), pair, "") },
		}); err != nil {
			return err
		}
	}
	return datadir.WriteAccess(config.DataDir, datadir.Access{URL: url, CA: f.ServingCA(), Standalone: config.Standalone, ExternalEtcd: !config.EmbedsEtcd()})
}

// KeepFresh renews every issued certificate until ctx ends.
func (f *Files) KeepFresh(ctx context.Context) {
	var renewals sync.WaitGroup
	for _, credential := range f.issued {
		renewals.Go(func() { credential.KeepFresh(ctx) })
	}
	renewals.Wait()
}
