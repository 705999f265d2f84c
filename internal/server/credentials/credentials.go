// Package credentials opens the server's CAs, and writes the files that derive from them:
// its own certificates, admin.kubeconfig and access.json.
package credentials

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

const (
	// ReplicaServerName is the name in every replica's certificate. Replicas are
	// trusted as a group, because their addresses change.
	ReplicaServerName = "replica.peer-apiserver.io"

	adminKubeconfigLifetime = 365 * 24 * time.Hour

	servingCheckPeriod = 2 * time.Second
)

// Files are the credentials in a data directory.
type Files struct {
	// CAs do not change while the server runs. They include the viewer CA only when standalone.
	CAs pki.Set

	config *options.Config
	issued []*pki.Credential
	// admin is nil unless standalone.
	admin *pki.Credential
	// servingCA is what clients verify the server with. WriteClientFiles sets it.
	servingCA atomic.Pointer[[]byte]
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
		if cas[pki.Viewer], err = pki.Load(dir, pki.Viewer); err != nil {
			return nil, fmt.Errorf("CAs: %w", err)
		}
		f.admin = &pki.Credential{
			Path:     datadir.AdminKubeconfig(config.DataDir),
			CA:       cas[pki.Admin],
			Subject:  pki.Subject{Name: "admin", Client: true},
			Lifetime: adminKubeconfigLifetime,
			Encode: func(pair pki.KeyPair) ([]byte, error) {
				return pki.Kubeconfig(config.LocalURL(), *f.servingCA.Load(), pair, "")
			},
		}
		f.issued = append(f.issued, f.admin)
	}
	if config.IssuesServingCertificate {
		if err := f.issueToSelf(datadir.ServingCredential(config.DataDir), pki.Serving, pki.Subject{Name: "peer-apiserver", Hosts: config.ServingHosts()}); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(f.issueForMachines(), f.issueForEtcd()); err != nil {
		return nil, err
	}
	return f, f.issueToSelf(datadir.ReplicaCredential(config.DataDir), pki.Replica, pki.Subject{Name: ReplicaServerName, Hosts: []string{ReplicaServerName}, Client: true})
}

func (f *Files) issueToSelf(path string, role pki.Role, subject pki.Subject) error {
	credential := &pki.Credential{Path: path, CA: f.CAs[role], Subject: subject, Lifetime: f.config.CertificateLifetime}
	f.issued = append(f.issued, credential)
	return credential.Write()
}

// issueForMachines puts the CA's certificate behind the server's, since a token has only the hash of the CA's key.
func (f *Files) issueForMachines() error {
	ca := f.CAs[pki.Serving]
	credential := &pki.Credential{
		Path: datadir.MachinesCredential(f.config.DataDir), CA: ca, Lifetime: f.config.CertificateLifetime,
		Subject: pki.Subject{Name: join.ServerName, Hosts: []string{join.ServerName}},
		Encode: func(pair pki.KeyPair) ([]byte, error) {
			return bytes.Join([][]byte{pair.Cert, ca.Cert, pair.Key}, []byte("\n")), nil
		},
	}
	f.issued = append(f.issued, credential)
	return credential.Write()
}

// issueForEtcd does so for a lone server too, since etcd reads the files when it starts and a replica may join later.
func (f *Files) issueForEtcd() error {
	if !f.config.EmbedsEtcd() {
		return nil
	}
	ca, err := pki.Load(datadir.PKI(f.config.DataDir), pki.Etcd)
	if err != nil {
		return fmt.Errorf("CAs: %w", err)
	}
	credential := &pki.Credential{
		Path: datadir.MemberCredential(f.config.DataDir), CA: ca, Lifetime: f.config.CertificateLifetime,
		Subject: pki.Subject{Name: embedded.MemberServerName, Hosts: []string{embedded.MemberServerName}, Client: true},
	}
	f.issued = append(f.issued, credential)
	if err := credential.Write(); err != nil {
		return err
	}
	return atomicfile.Write(datadir.MemberCA(f.config.DataDir), ca.Cert, 0o600)
}

// KeepFresh renews every issued certificate until ctx ends.
func (f *Files) KeepFresh(ctx context.Context) {
	var renewals sync.WaitGroup
	for _, credential := range f.issued {
		renewals.Go(func() { credential.KeepFresh(ctx) })
	}
	renewals.Wait()
}

// WriteClientFiles writes what tells clients how to reach the server: access.json and, when
// standalone, admin.kubeconfig. Call it before KeepFresh. It does nothing if they are up to date.
//
// With --tls-cert-file, clients trust the certificate that the listener serves. That may not be
// the one in the file, which the listener ignores until it has the matching key.
func (f *Files) WriteClientFiles(listener *genericapiserver.SecureServingInfo) (err error) {
	config, ca := f.config, f.CAs[pki.Serving].Cert
	if !config.IssuesServingCertificate {
		served, _ := listener.Cert.CurrentCertKeyContent()
		if ca, err = pki.OnlyCertificates(served); err != nil {
			return fmt.Errorf("--tls-cert-file: %w", err)
		}
	}
	previous := f.servingCA.Swap(&ca)
	if previous != nil && bytes.Equal(*previous, ca) {
		return nil
	}
	err = datadir.WriteAccess(config.DataDir, datadir.Access{URL: config.LocalURL(), CA: ca, Standalone: config.Standalone, ExternalEtcd: !config.EmbedsEtcd()})
	if err == nil && f.admin != nil {
		err = f.admin.Write()
	}
	if err != nil {
		f.servingCA.Store(previous) // So that the next call tries again.
	}
	return err
}

// FollowListener keeps the listener's certificates and client CAs, and the client files, up to date until ctx ends.
//
// k8s.io/apiserver watches the file that a path led to. It misses a symbolic link that is
// pointed at a new file while the old one stays, which is how certbot renews.
func (f *Files) FollowListener(ctx context.Context, listener *genericapiserver.SecureServingInfo) {
	sources := []dynamiccertificates.Notifier{listener.Cert, listener.ClientCA}
	for _, pair := range listener.SNICerts {
		sources = append(sources, pair)
	}
	var failing bool
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var errs []error
		for _, source := range sources {
			if file, ok := source.(dynamiccertificates.ControllerRunner); ok {
				errs = append(errs, file.RunOnce(ctx))
			}
		}
		err := errors.Join(append(errs, f.WriteClientFiles(listener))...)
		if err != nil && !failing {
			klog.FromContext(ctx).Error(err, "Cannot reload the listener's certificate files, or update admin.kubeconfig and access.json from them")
		}
		failing = err != nil
	}, servingCheckPeriod)
}
