package join

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

const (
	stateVersion = 1
	stateFile    = "machine.json"
	lockFile     = "machine.lock"
)

// ErrLocked means that another process is using the state directory.
var ErrLocked = errors.New("another process is using it")

// state is the content of stateFile. One file has it all, so a crash cannot part a key from its certificate.
type state struct {
	Version int `json:"version"`
	// JoiningKey is the key of a join that has not finished. The server may know it already.
	JoiningKey string `json:"joiningKey,omitempty"`
	// JoiningName is the name that JoiningKey was made for. Clones of an image must not share a key.
	JoiningName string `json:"joiningName,omitempty"`

	// Key is the private key of Grant's certificate, in PEM.
	Key   string `json:"key,omitempty"`
	Grant *Grant `json:"grant,omitempty"`
	// GrantTime is when Grant came, by this machine's clock, which may differ from the server's.
	GrantTime time.Time `json:"grantTime,omitzero"`
}

// HasState says whether a machine has joined with this state directory, or has begun to.
func HasState(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, stateFile))
	return err == nil
}

// HasJoined is HasState without a join that has only begun. A file that is damaged counts, so that
// Open reports it.
func HasJoined(dir string) bool {
	s, err := readState(dir)
	return s.Grant != nil || err != nil && HasState(dir)
}

// lockDir makes the directory if need be, and locks it.
func lockDir(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	if locked, err := lock.TryLock(); err != nil {
		return nil, err
	} else if !locked {
		return nil, ErrLocked
	}
	_ = atomicfile.Sweep(dir) // what it cannot remove does no harm
	return lock, nil
}

func readState(dir string) (s state, err error) {
	content, err := os.ReadFile(filepath.Join(dir, stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return state{Version: stateVersion}, nil
	}
	if err == nil {
		err = statefile.Decode(content, stateVersion, &s)
	}
	return s, err
}

func (s state) write(dir string) error {
	content, err := json.MarshalIndent(s, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, stateFile), append(content, '\n'), 0o600)
}

// credentials are a Grant and its key, parsed. They never change.
type credentials struct {
	certificate tls.Certificate
	identity    pki.Machine
	serverCAs   []*x509.Certificate
	replicaCA   *x509.CertPool
	serverURLs  []string
	grantTime   time.Time
}

func (s state) credentials() (c *credentials, err error) {
	c = &credentials{serverURLs: s.Grant.ServerURLs, grantTime: s.GrantTime, replicaCA: x509.NewCertPool()}
	if c.certificate, err = tls.X509KeyPair([]byte(s.Grant.Certificate), []byte(s.Key)); err != nil {
		return nil, err
	}
	if c.identity, err = pki.MachineOf(c.certificate.Leaf); err != nil {
		return nil, err
	}
	if c.serverCAs, err = certutil.ParseCertsPEM([]byte(s.Grant.ServerCA)); err != nil {
		return nil, fmt.Errorf("the server's CA: %w", err)
	}
	if s.Grant.ReplicaCA != "" && !c.replicaCA.AppendCertsFromPEM([]byte(s.Grant.ReplicaCA)) {
		return nil, errors.New("the replicas' CA is not a certificate")
	}
	return c, checkURLs(c.serverURLs)
}

// lifetime does not count the time by which certificates are backdated.
func (c *credentials) lifetime() time.Duration {
	return max(c.certificate.Leaf.NotAfter.Sub(pki.IssueTime(c.certificate.Leaf)), time.Second)
}

// sameInstallation says whether a token is from the installation that gave these credentials.
func (c *credentials) sameInstallation(token *Token) bool {
	return slices.ContainsFunc(c.serverCAs, func(ca *x509.Certificate) bool { return pki.KeyHash(ca.RawSubjectPublicKeyInfo) == token.CAHash })
}

func (c *credentials) tlsConfig() *tls.Config {
	roots := x509.NewCertPool()
	for _, ca := range c.serverCAs {
		roots.AddCert(ca)
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12, ServerName: ServerName, RootCAs: roots,
		// Certificates would be sent only to a server that lists their CA.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &c.certificate, nil },
	}
}
