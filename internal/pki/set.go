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

// Role is the one thing that a CA's certificates are good for.
type Role string

// The roles.
const (
	Serving  Role = "serving"
	Admin    Role = "admin"
	PeerRole Role = "peer"
	Replica  Role = "replica"
	Balancer Role = "balancer"
	Viewer   Role = "viewer"
	// Etcd is for the traffic between the members of the embedded etcd.
	Etcd Role = "etcd"
)

// roles are those whose CAs are stored. The others are in derivedFrom.
var roles = []Role{Serving, Admin, PeerRole, Replica, Balancer}

func (r Role) certFile() string { return string(r) + "-ca.crt" }
func (r Role) keyFile() string  { return string(r) + "-ca.key" }

// Set has CAs by role. Open returns those that are stored, and no derived one.
type Set map[Role]*CA

// Load reads one CA from dir. It computes a derived CA, unless an operator has put files for that role there.
func Load(dir string, role Role) (*CA, error) {
	cert, err := readPEM(CertPath(dir, role))
	if parentRole, derived := derivedFrom[role]; derived && errors.Is(err, fs.ErrNotExist) {
		parent, err := Load(dir, parentRole)
		if err != nil {
			return nil, err
		}
		return parent.derive(role)
	}
	if err != nil {
		return nil, err
	}
	key, err := readPEM(filepath.Join(dir, role.keyFile()))
	if err != nil {
		// Not wrapped with %w: Open would take a missing key for a missing CA, and replace it.
		return nil, fmt.Errorf("%s has no usable key: %s", role.certFile(), err.Error())
	}
	ca, err := parseCA(KeyPair{Cert: cert, Key: key})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", CertPath(dir, role), err)
	}
	if _, derived := derivedFrom[role]; derived {
		if other := ca.speaksFor(dir); other != "" {
			return nil, fmt.Errorf("%s has the key of %s or is signed by it, so its certificates would have that role too; use an unrelated CA",
				CertPath(dir, role), other.certFile())
		}
	}
	return ca, nil
}

// speaksFor returns a stored role whose CA in dir would accept what this CA issues, or "".
func (ca *CA) speaksFor(dir string) Role {
	for _, role := range roles {
		other, err := Load(dir, role)
		if err == nil && (bytes.Equal(ca.cert.RawSubjectPublicKeyInfo, other.cert.RawSubjectPublicKeyInfo) || ca.cert.CheckSignatureFrom(other.cert) == nil) {
			return role
		}
	}
	return ""
}

// Open reads the CAs in dir, making those that are absent and renewing
// those that are ageing or not valid yet.
func Open(dir string, now time.Time) (Set, error) {
	set := Set{}
	for _, role := range roles {
		ca, err := Load(dir, role)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			ca, err = NewCA(role, now)
		case err == nil:
			ca, err = ca.renewed(now)
		}
		if err != nil {
			return nil, err
		}
		set[role] = ca
	}
	return set, set.Save(dir)
}

// Save writes the CAs that differ from those in dir.
func (s Set) Save(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for role, ca := range s {
		old, err := Load(dir, role)
		if err == nil && old.cert.Equal(ca.cert) {
			continue
		}
		certPath := CertPath(dir, role)
		// Load trusts the key beside a certificate. Remove the old certificate first,
		// so that a crash cannot leave it beside the new key.
		if err == nil && !bytes.Equal(old.cert.RawSubjectPublicKeyInfo, ca.cert.RawSubjectPublicKeyInfo) {
			if err := os.Remove(certPath); err != nil {
				return err
			}
		}
		if err := atomicfile.Write(filepath.Join(dir, role.keyFile()), ca.Key, 0o600); err != nil {
			return err
		}
		if err := atomicfile.Write(certPath, ca.Cert, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// MergeInto adds to the data of a Secret the CAs that it lacks, and renews those in it
// that are ageing. It returns the CAs that the data then has, and whether it changed.
func (s Set) MergeInto(data map[string][]byte, now time.Time) (merged Set, changed bool, err error) {
	merged = Set{}
	for role, ca := range s {
		var stored *CA
		if cert, ok := data[role.certFile()]; ok {
			if stored, err = parseCA(KeyPair{Cert: cert, Key: data[role.keyFile()]}); err != nil {
				return nil, false, fmt.Errorf("%s: %w", role.certFile(), err)
			}
			if ca, err = stored.renewed(now); err != nil {
				return nil, false, err
			}
		}
		if ca != stored {
			data[role.certFile()], data[role.keyFile()] = ca.Cert, ca.Key
			changed = true
		}
		merged[role] = ca
	}
	return merged, changed, nil
}

// CertPath is the file in dir with the certificate of a role's CA.
func CertPath(dir string, role Role) string { return filepath.Join(dir, role.certFile()) }
