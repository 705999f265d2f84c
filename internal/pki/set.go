package pki

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// Role is the one thing that an authority's certificates are good for.
type Role string

// The roles.
const (
	Serving  Role = "serving"
	Admin    Role = "admin"
	PeerRole Role = "peer"
	Replica  Role = "replica"
	Balancer Role = "balancer"
)

var roles = []Role{Serving, Admin, PeerRole, Replica, Balancer}

func (r Role) certFile() string { return string(r) + "-ca.crt" }
func (r Role) keyFile() string  { return string(r) + "-ca.key" }

// Set has an authority for every role.
type Set map[Role]*Authority

// Dir is where the authorities of a data directory are kept.
func Dir(dataDir string) string { return filepath.Join(dataDir, "pki") }

// Load reads one authority from dir.
func Load(dir string, role Role) (*Authority, error) {
	cert, err := os.ReadFile(filepath.Join(dir, role.certFile()))
	if err != nil {
		return nil, err
	}
	key, err := os.ReadFile(filepath.Join(dir, role.keyFile()))
	if err != nil {
		// Not wrapped: a certificate without its key must not pass for an absent authority.
		return nil, fmt.Errorf("%s has no usable key: %s", role.certFile(), err.Error())
	}
	authority, err := parseAuthority(KeyPair{Cert: bytes.TrimPrefix(cert, []byte("\ufeff")), Key: bytes.TrimPrefix(key, []byte("\ufeff"))})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, role.certFile()), err)
	}
	return authority, nil
}

// Open reads the authorities in dir, making those that are absent and renewing
// those that are ageing or not valid yet.
func Open(dir string, now time.Time) (Set, error) {
	set := Set{}
	for _, role := range roles {
		authority, err := Load(dir, role)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			authority, err = newAuthority(role, now)
		case err == nil:
			authority, err = authority.renewed(now)
		}
		if err != nil {
			return nil, err
		}
		set[role] = authority
	}
	return set, set.Save(dir)
}

// Save writes the authorities that differ from those in dir.
func (s Set) Save(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for role, authority := range s {
		old, err := Load(dir, role)
		if err == nil && old.cert.Equal(authority.cert) {
			continue
		}
		certPath := filepath.Join(dir, role.certFile())
		// The certificate marks a complete pair, so a crash must not leave it beside another key.
		if err == nil && !bytes.Equal(old.cert.RawSubjectPublicKeyInfo, authority.cert.RawSubjectPublicKeyInfo) {
			if err := os.Remove(certPath); err != nil {
				return err
			}
		}
		if err := atomicfile.Write(filepath.Join(dir, role.keyFile()), authority.Key, 0o600); err != nil {
			return err
		}
		if err := atomicfile.Write(certPath, authority.Cert, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// CertPath is the file in dir with the certificate of a role's authority.
func CertPath(dir string, role Role) string { return filepath.Join(dir, role.certFile()) }
