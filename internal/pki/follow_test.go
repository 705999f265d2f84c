package pki

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func write(t *testing.T, path string, parts ...[]byte) {
	t.Helper()
	if err := os.WriteFile(path, slices.Concat(parts...), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestAFollowedKeyPairChangesOnlyWhenBothFilesMatch(t *testing.T) {
	dir := t.TempDir()
	cas, certPath, keyPath := open(t, dir, time.Now()), filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	old, renewed := cas[Admin], cas[Replica]
	write(t, certPath, old.Cert)
	write(t, keyPath, old.Key)
	current, err := FollowKeyPair(certPath, keyPath)
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		name   string
		change func()
		want   *CA
	}{
		{"the certificate is replaced", func() { write(t, certPath, renewed.Cert) }, old},
		{"the key is emptied", func() { write(t, keyPath) }, old},
		{"the key is removed", func() { _ = os.Remove(keyPath) }, old},
		{"the key is replaced", func() { write(t, keyPath, renewed.Key) }, renewed},
		{"both are put back", func() { write(t, certPath, old.Cert); write(t, keyPath, old.Key) }, old},
	} {
		if step.change(); !current().Leaf.Equal(step.want.cert) {
			t.Errorf("after %s: got %s, want %s", step.name, current().Leaf.Subject, step.want.cert.Subject)
		}
	}
}

func TestFollowedCAsAreReplacedAndNotAddedTo(t *testing.T) {
	dir := t.TempDir()
	cas, path := open(t, dir, time.Now()), filepath.Join(dir, "ca.crt")
	write(t, path, cas[Admin].Cert)
	current, err := FollowCAs(path)
	if err != nil {
		t.Fatal(err)
	}
	if first := current(); !first.Equal(cas[Admin].Pool()) || current() != first {
		t.Error("an unchanged file does not give the same pool of its CA")
	}
	if write(t, path, cas[Replica].Cert); !current().Equal(cas[Replica].Pool()) {
		t.Error("the pool is not that of the new file")
	}
}

func TestAFileFromWindowsReadsLikeACleanOne(t *testing.T) {
	dir := t.TempDir()
	ca, path := open(t, dir, time.Now())[Admin], filepath.Join(dir, "both.pem")
	write(t, path, []byte("\ufeff"), bytes.ReplaceAll(slices.Concat(ca.Cert, ca.Key), []byte("\n"), []byte("\r\n")))
	if pair, err := FollowKeyPair(path, path); err != nil || !pair().Leaf.Equal(ca.cert) {
		t.Errorf("as a key pair: %v", err)
	}
	if pool, err := FollowCAs(path); err != nil || !pool().Equal(ca.Pool()) {
		t.Errorf("as CAs: %v", err)
	}
	if certs, err := FollowCertificates(path); err != nil || !bytes.Equal(certs(), ca.Cert) {
		t.Errorf("as certificates without the key: %v", err)
	}
}

func TestAnUnusableFileIsNamedAtTheStart(t *testing.T) {
	dir := t.TempDir()
	write(t, filepath.Join(dir, "empty"))
	write(t, filepath.Join(dir, "text"), []byte("text"))
	for _, name := range []string{"absent", "empty", "text"} {
		path := filepath.Join(dir, name)
		_, casErr := FollowCAs(path)
		_, pairErr := FollowKeyPair(path, path)
		for _, err := range []error{casErr, pairErr} {
			if err == nil || !strings.Contains(err.Error(), path) {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
}
