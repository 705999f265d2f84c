// Package datadir is the layout of the server's data directory, shared by the server
// and the issue, backup and restore commands. Each function takes the directory's path.
package datadir

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// Default is the default of --data-dir.
const Default = "/var/lib/peer-apiserver"

// PKI is the directory with the CAs and a standalone server's cluster name.
func PKI(dir string) string { return filepath.Join(dir, "pki") }

// Etcd is the directory with the embedded etcd's files.
func Etcd(dir string) string { return filepath.Join(dir, "etcd") }

// EtcdSocket is the embedded etcd's unix socket, or a link to it.
func EtcdSocket(dir string) string { return filepath.Join(dir, "run", "etcd.sock") }

// AdminKubeconfig is the kubeconfig that a standalone server writes for its owner.
func AdminKubeconfig(dir string) string { return filepath.Join(dir, "admin.kubeconfig") }

// ServingCredential is the serving certificate and key that the server issues to itself.
func ServingCredential(dir string) string { return filepath.Join(dir, "run", "serving.pem") }

// MachinesCredential is the serving certificate and key that the server presents to machines that join or have joined.
func MachinesCredential(dir string) string { return filepath.Join(dir, "run", "machines.pem") }

// ReplicaCredential is the certificate and key that this replica presents to other replicas and to balancer hosts.
func ReplicaCredential(dir string) string { return filepath.Join(dir, "run", "replica.pem") }

// MemberCredential is the certificate and key that the embedded etcd presents to the other members.
func MemberCredential(dir string) string { return filepath.Join(dir, "run", "member.pem") }

// MemberCA is the certificate with which the embedded etcd verifies the other members.
func MemberCA(dir string) string { return filepath.Join(dir, "run", "member-ca.pem") }

// EtcdCAs is the CA bundle that the server gives its etcd clients in place of --etcd-cafile.
func EtcdCAs(dir string) string { return filepath.Join(dir, "run", "etcd-cas.pem") }

func accessFile(dir string) string { return filepath.Join(dir, "run", "access.json") }

// RestoreStaging is the pattern of the directory in which a restore prepares pki and etcd.
const RestoreStaging = ".restore-*"

// CheckNoRestoreWasCutShort keeps a server from making new CAs while its own are only moved aside.
func CheckNoRestoreWasCutShort(dir string) error {
	staged, _ := fs.Glob(os.DirFS(dir), RestoreStaging) // The pattern is valid.
	if _, err := os.Stat(PKI(dir)); err == nil || len(staged) == 0 {
		return nil
	}
	return fmt.Errorf("a restore or recovery in %s was cut short; move pki and etcd back from the newest before-restore-* directory if there is one, and run it again", dir)
}

// ErrLocked means that another process is using the data directory.
var ErrLocked = errors.New("in use by another process")

// Lock creates the data directory and locks it until release is called. A second
// etcd on one directory would hang, and take the first one's socket.
func Lock(dir string) (release func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("data directory: %w", err)
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		err = ErrLocked
	}
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", dir, err)
	}
	return func() { _ = lock.Unlock() }, nil
}

// ClusterName returns a standalone server's default cluster name, which the first call
// generates. It is kept beside the CAs and not in etcd, so that the server still
// recognises its balancers after etcd is wiped.
func ClusterName(dir string) (string, error) {
	path := clusterNameFile(dir)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		name := string(uuid.NewUUID())
		return name, SetClusterName(dir, name)
	}
	name := strings.TrimSpace(string(bytes.TrimPrefix(data, []byte("\ufeff"))))
	if err == nil && name == "" {
		err = fmt.Errorf("%s is empty; restore it, or give --cluster-name", path)
	}
	return name, err
}

// SetClusterName replaces what ClusterName returns.
func SetClusterName(dir, name string) error {
	return atomicfile.Write(clusterNameFile(dir), []byte(name+"\n"), 0o644)
}

func clusterNameFile(dir string) string { return filepath.Join(PKI(dir), "cluster-name") }

// Access says how clients reach the server, as of its last start. The issue and
// backup commands read it, so that they need none of the server's flags.
type Access struct {
	URL string `json:"url"`
	// CA verifies the serving certificate.
	CA           []byte `json:"ca"`
	Standalone   bool   `json:"standalone"`
	ExternalEtcd bool   `json:"externalEtcd"`
}

// ReadAccess reads what WriteAccess wrote.
func ReadAccess(dir string) (Access, error) {
	var access Access
	data, err := os.ReadFile(accessFile(dir))
	if err != nil {
		return access, err
	}
	if err := json.Unmarshal(data, &access); err != nil {
		return access, fmt.Errorf("%s: %w", accessFile(dir), err)
	}
	return access, nil
}

// WriteAccess replaces the stored Access.
func WriteAccess(dir string, access Access) error {
	data, err := json.Marshal(access)
	if err != nil {
		return err
	}
	return atomicfile.Write(accessFile(dir), data, 0o600)
}
