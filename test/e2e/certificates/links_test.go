//go:build e2e

package certificates

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// linkedFiles are reached through a symbolic link to a directory, as in a mounted Secret.
type linkedFiles struct {
	tlsFiles
	link string
}

func newLinkedFiles(t *testing.T, first tlsFiles) linkedFiles {
	dir := framework.TempDir(t)
	f := linkedFiles{link: filepath.Join(dir, "..data")}
	f.CAFile, f.CertFile, f.KeyFile = filepath.Join(dir, "ca.crt"), filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	f.pointAt(t, first)
	for _, path := range []string{f.CAFile, f.CertFile, f.KeyFile} {
		framework.Must(t, os.Symlink(filepath.Join("..data", filepath.Base(path)), path))
	}
	return f
}

// pointAt moves the link to a copy of next, with CRLF line ends, and returns the previous directory.
func (f linkedFiles) pointAt(t *testing.T, next tlsFiles) (previous string) {
	t.Helper()
	dir := framework.TempDir(t)
	for name, source := range map[string]string{"ca.crt": next.CAFile, "tls.crt": next.CertFile, "tls.key": next.KeyFile} {
		framework.Must(t, os.WriteFile(filepath.Join(dir, name), bytes.ReplaceAll(read(t, source), []byte("\n"), []byte("\r\n")), 0o600))
	}
	previous, _ = os.Readlink(f.link) // There is none at first.
	framework.Must(t, os.Symlink(dir, f.link+".new"))
	framework.Must(t, os.Rename(f.link+".new", f.link))
	return previous
}

func adminConfig(t *testing.T, server *framework.Server) *rest.Config {
	return framework.LoadConfig(t, filepath.Join(server.DataDir, "admin.kubeconfig"))
}

func TestAServingCertificateIsFollowedThroughSymbolicLinks(t *testing.T) {
	t.Parallel()
	for name, deletesOldFiles := range map[string]bool{"as the kubelet does": true, "as certbot does": false} {
		for flag, flags := range map[string]func(linkedFiles) []string{
			"tls-cert-file": func(f linkedFiles) []string {
				return []string{"--tls-cert-file=" + f.CertFile, "--tls-private-key-file=" + f.KeyFile}
			},
			"tls-sni-cert-key": func(f linkedFiles) []string {
				return []string{"--tls-sni-cert-key=" + f.CertFile + "," + f.KeyFile + ":api.example"}
			},
		} {
			t.Run(flag+" "+name, func(t *testing.T) {
				t.Parallel()
				files := newLinkedFiles(t, newTLSFiles(t))
				server := framework.StartServer(t, framework.ServerOptions{Flags: flags(files)})
				for range 2 {
					ca := framework.NewCA(t, "CA")
					next := tlsFiles{CAFile: ca.File, KeyPair: ca.Issue(t, "server", nil, framework.Loopback, "api.example")}
					if previous := files.pointAt(t, next); deletesOldFiles {
						framework.Must(t, os.RemoveAll(previous))
					}
					config := adminConfig(t, server)
					config.CAData, config.ServerName = read(t, next.CAFile), "api.example"
					server.Await(t, "the new certificate to be served", func() error { return reaches(t, config) })
					server.Await(t, "admin.kubeconfig to work", func() error { return reaches(t, adminConfig(t, server)) })
				}
			})
		}
	}
}

func TestAdminKubeconfigIgnoresACertificateThatIsNotServed(t *testing.T) {
	t.Parallel()
	for name, replace := range map[string]func(t *testing.T, files, next tlsFiles){
		"without its key": func(t *testing.T, files, next tlsFiles) {
			framework.Must(t, os.WriteFile(files.CertFile, read(t, next.CertFile), 0o600))
		},
		"with a byte order mark": func(t *testing.T, files, next tlsFiles) {
			framework.Must(t, os.WriteFile(next.CertFile, slices.Concat([]byte("\ufeff"), read(t, next.CertFile)), 0o600))
			files.replaceWith(t, next)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			files := newTLSFiles(t)
			server := framework.StartServer(t, framework.ServerOptions{Flags: []string{
				"--tls-cert-file=" + files.CertFile, "--tls-private-key-file=" + files.KeyFile,
			}})
			replace(t, files, newTLSFiles(t))
			// The server looks for a new certificate every 2 seconds.
			framework.Consistently(t, 5*time.Second, "admin.kubeconfig to work", func() error { return reaches(t, adminConfig(t, server)) })
		})
	}
}
