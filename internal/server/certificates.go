package server

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// replicaServerName is the name in every replica's certificate. Replicas are
// trusted as a group, and their addresses change.
const replicaServerName = "replica.peer-apiserver.io"

const adminKubeconfigLifetime = 365 * 24 * time.Hour

// AdminKubeconfigPath is where a standalone server leaves credentials for its owner.
func AdminKubeconfigPath(dataDir string) string { return filepath.Join(dataDir, "admin.kubeconfig") }

func (s *Server) runFile(name string) string { return filepath.Join(s.options.DataDir, "run", name) }

// replicaCredential is the file with this replica's certificate and key.
func (s *Server) replicaCredential() string { return s.runFile("replica.pem") }

func (s *Server) caFile(role pki.Role) string { return pki.CertPath(pki.Dir(s.options.DataDir), role) }

// openCertificates settles the authorities, and issues the server's own certificates.
func (s *Server) openCertificates(ctx context.Context) (err error) {
	dir := pki.Dir(s.options.DataDir)
	if s.authorities, err = pki.Open(dir, time.Now()); err != nil {
		return fmt.Errorf("certificate authorities: %w", err)
	}
	if namespace, name, ok := strings.Cut(s.options.CASecret, "/"); ok {
		ctx, cancel := context.WithTimeout(ctx, startupTimeout)
		defer cancel()
		if s.authorities, err = shareCAs(ctx, s.authorities, s.host.client.CoreV1().Secrets(namespace), name); err != nil {
			return fmt.Errorf("--ca-secret %s: %w", s.options.CASecret, err)
		}
		// The issue command reads them from there.
		if err := s.authorities.Save(dir); err != nil {
			return err
		}
	}

	if serving := &s.options.API.SecureServing.ServerCert.CertKey; serving.CertFile == "" {
		path := s.runFile("serving.pem")
		serving.CertFile, serving.KeyFile = path, path
		s.servingCA = s.authorities[pki.Serving].Cert
		if err := s.issueToSelf(path, pki.Serving, pki.Subject{Name: "peer-apiserver", Hosts: s.options.servingHosts()}); err != nil {
			return err
		}
	} else if s.servingCA, err = pki.CertificatesIn(serving.CertFile); err != nil {
		return fmt.Errorf("--tls-cert-file: %w", err)
	}
	return s.issueToSelf(s.replicaCredential(), pki.Replica, pki.Subject{Name: replicaServerName, Hosts: []string{replicaServerName}, Client: true})
}

func (s *Server) issueToSelf(path string, role pki.Role, subject pki.Subject) error {
	return s.keepFresh(&pki.Credential{Path: path, CA: s.authorities[role], Subject: subject, Lifetime: s.options.CertificateLifetime})
}

func (s *Server) keepFresh(credential *pki.Credential) error {
	s.tasks = append(s.tasks, credential.KeepFresh)
	return credential.Write()
}

// writeAdminKubeconfig must wait until the port is known.
func (s *Server) writeAdminKubeconfig() error {
	url := s.options.localURL()
	return s.keepFresh(&pki.Credential{
		Path:     AdminKubeconfigPath(s.options.DataDir),
		CA:       s.authorities[pki.Admin],
		Subject:  pki.Subject{Name: "admin", Client: true},
		Lifetime: adminKubeconfigLifetime,
		Encode:   func(pair pki.KeyPair) ([]byte, error) { return pki.Kubeconfig(url, s.servingCA, pair, "") },
	})
}
