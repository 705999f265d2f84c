// Package credentials opens the server's CAs, and writes the files that derive from them:
// its own certificates, admin.kubeconfig and access.json.
package credentials

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

const (
	// replicaServerName is the name in every replica's certificate. Replicas are
	// trusted as a group, because their addresses change.
	replicaServerName = "replica.peer-apiserver.io"

	adminKubeconfigLifetime = 365 * 24 * time.Hour

	servingCheckPeriod = 2 * time.Second
)

// Files are the credentials in a data directory.
type Files struct {
	// CAs do not change while the server runs.
	CAs pki.Set

	config *options.Config
	issued []*pki.Credential
	// admin is nil unless standalone.
	admin *pki.Credential
	// writtenCA is the ServingCA that the client files have.
	writtenCA []byte
}

// Open loads or creates the CAs, shares them through --ca-secret, and issues the server's own certificates.
func Open(ctx context.Context, config *options.Config) (*Files, error) {
	dir := datadir.PKI(config.DataDir)
	cas, err := pki.Open(dir, time.Now())
	if err != nil {
		return nil, fmt.Errorf("CAs: %w", err)
	}
	if namespace, name, ok := strings.Cut(config.CASecret, "/"); ok {
		if cas, err = config.HostCluster.ShareCAs(ctx, cas, namespace, name); err != nil {
			return nil, fmt.Errorf("--ca-secret %s: %w", config.CASecret, err)
		}
		// The issue command reads the CAs from the data directory, not from the Secret.
		if err := cas.Save(dir); err != nil {
			return nil, err
		}
	}
	f := &Files{CAs: cas, config: config}
	if config.Standalone {
		f.admin = &pki.Credential{
			Path:     datadir.AdminKubeconfig(config.DataDir),
			CA:       cas[pki.Admin],
			Subject:  pki.Subject{Name: "admin", Client: true},
			Lifetime: adminKubeconfigLifetime,
			Encode: func(pair pki.KeyPair) ([]byte, error) {
				return pki.Kubeconfig(config.LocalURL(), f.ServingCA(), pair, "")
			},
		}
		f.issued = append(f.issued, f.admin)
	}
	if config.ServingCertificates == nil {
		if err := f.issueToSelf(datadir.ServingCredential(config.DataDir), pki.Serving, pki.Subject{Name: "peer-apiserver", Hosts: config.ServingHosts()}); err != nil {
			return nil, err
		}
	}
	return f, f.issueToSelf(datadir.ReplicaCredential(config.DataDir), pki.Replica, pki.Subject{Name: replicaServerName, Hosts: []string{replicaServerName}, Client: true})
}

func (f *Files) issueToSelf(path string, role pki.Role, subject pki.Subject) error {
	credential := &pki.Credential{Path: path, CA: f.CAs[role], Subject: subject, Lifetime: f.config.CertificateLifetime}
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
// standalone, admin.kubeconfig. Call it when the port is open, and before KeepFresh.
func (f *Files) WriteClientFiles() error {
	config, ca := f.config, f.ServingCA()
	err := datadir.WriteAccess(config.DataDir, datadir.Access{URL: config.LocalURL(), CA: ca, Standalone: config.Standalone, ExternalEtcd: !config.EmbedsEtcd()})
	if err == nil && f.admin != nil {
		err = f.admin.Write()
	}
	if err == nil {
		f.writtenCA = ca
	}
	return err
}

// KeepFresh renews every issued certificate, and rewrites the client files when
// --tls-cert-file is replaced, until ctx ends.
func (f *Files) KeepFresh(ctx context.Context) {
	var renewals sync.WaitGroup
	for _, credential := range f.issued {
		renewals.Go(func() { credential.KeepFresh(ctx) })
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if bytes.Equal(f.ServingCA(), f.writtenCA) {
			return
		}
		if err := f.WriteClientFiles(); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot give the new --tls-cert-file to admin.kubeconfig and the issue command")
		}
	}, servingCheckPeriod)
	renewals.Wait()
}
