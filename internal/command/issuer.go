package command

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// issuer has the flags that the issue commands share. It signs certificates and writes them out.
type issuer struct {
	dataDir, output, server, serverCA string
	lifetime                          time.Duration
}

func (i *issuer) requireStandalone(who string) error {
	if access, err := datadir.ReadAccess(i.dataDir); err == nil && !access.Standalone {
		return fmt.Errorf("this server extends a host cluster, whose RBAC decides who is %s: use the host cluster's credentials", who)
	}
	return nil
}

func (i *issuer) issue(role pki.Role, subject pki.Subject) (pki.KeyPair, error) {
	if i.lifetime <= 0 {
		return pki.KeyPair{}, fmt.Errorf("--lifetime is %v, and must be positive", i.lifetime)
	}
	if err := checkDirectory("--data-dir", i.dataDir); err != nil {
		return pki.KeyPair{}, err
	}
	ca, err := pki.Load(datadir.PKI(i.dataDir), role)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%s has no certificate authorities: give the --data-dir of a server that has been started", i.dataDir)
	}
	if err != nil {
		return pki.KeyPair{}, err
	}
	if err := ca.CheckDates(time.Now()); err != nil {
		return pki.KeyPair{}, fmt.Errorf("%w; if this machine's clock is right, restart the server, which renews its own CAs", err)
	}
	return ca.Issue(subject, i.lifetime)
}

func (i *issuer) writeKubeconfig(stdout io.Writer, role pki.Role, subject pki.Subject, namespace string) error {
	pair, err := i.issue(role, subject)
	if err != nil {
		return err
	}
	access, err := i.access()
	if err != nil {
		return err
	}
	address := cmp.Or(i.server, access.URL)
	if parsed, err := url.Parse(address); err != nil || parsed.Scheme != "https" || parsed.Hostname() == "" {
		return fmt.Errorf("--server is %q, and must be a URL such as https://192.0.2.1:8443", address)
	}
	kubeconfig, err := pki.Kubeconfig(address, access.CA, pair, namespace)
	if err != nil {
		return err
	}
	return writeOutput(cmp.Or(i.output, "-"), stdout, func(out io.Writer) error {
		_, err := out.Write(kubeconfig)
		return err
	})
}

// access returns where the server last listened, and the CA that clients are to verify it with.
func (i *issuer) access() (datadir.Access, error) {
	access, err := datadir.ReadAccess(i.dataDir)
	if errors.Is(err, fs.ErrNotExist) {
		// No server has run here: the directory has only CAs, copied from a server or its Secret.
		access.CA, err = pki.CertificatesIn(pki.CertPath(datadir.PKI(i.dataDir), pki.Serving))
	}
	if err == nil && i.serverCA != "" {
		if access.CA, err = pki.CertificatesIn(i.serverCA); err != nil {
			err = fmt.Errorf("--certificate-authority: %w", err)
		}
	}
	return access, err
}

// writeFiles writes a key pair, and the CA that verifies the other side, into the directory --output.
func (i *issuer) writeFiles(pair pki.KeyPair, ca []byte) error {
	if err := os.MkdirAll(i.output, 0o700); err != nil {
		return err
	}
	return errors.Join(
		atomicfile.Write(filepath.Join(i.output, "tls.key"), pair.Key, 0o600),
		atomicfile.Write(filepath.Join(i.output, "tls.crt"), pair.Cert, 0o644),
		atomicfile.Write(filepath.Join(i.output, "ca.crt"), ca, 0o644))
}
