package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/keyutil"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func verifies(ca *CA, cert *x509.Certificate) bool {
	return VerifyChain([]*x509.Certificate{cert}, x509.VerifyOptions{Roots: ca.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}) == nil
}

// Every release must derive the same keys. This one was computed apart from the code, with Python's hmac.
func TestADerivedKeyNeverChanges(t *testing.T) {
	const want = "9607cebf4152d45f0789b526f3566299b16746731e63a814476e618e1fe57c8f"
	secret := bytes.Repeat([]byte{1}, 32)
	for _, key := range []crypto.Signer{must(ecdsa.ParseRawPrivateKey(elliptic.P256(), secret)), ed25519.NewKeyFromSeed(secret)} {
		parent := &CA{signer: key, cert: must(NewCA(Admin, time.Now())).cert}
		if got := hex.EncodeToString(must(secretOf(must(parent.derive(Viewer)).signer))); got != want {
			t.Errorf("from a %T: got %s, want %s", key, got, want)
		}
	}
}

func TestTheViewerCAFollowsTheAdminCAsKey(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	admin := open(t, dir, now.Add(-caLifetime/10*9))[Admin]
	files := len(must(os.ReadDir(dir)))
	viewer := issue(t, must(Load(dir, Viewer)), Subject{Name: "alice", Client: true})
	if len(must(os.ReadDir(dir))) != files {
		t.Error("deriving a CA wrote a file")
	}
	if verifies(admin, viewer) || verifies(must(Load(dir, Viewer)), issue(t, admin, Subject{Name: "root", Client: true})) {
		t.Error("a viewer passes for an admin, or an admin for a viewer")
	}

	renewed := open(t, dir, now)[Admin]
	if ca := must(Load(dir, Viewer)); !verifies(ca, viewer) || !ca.cert.NotAfter.Equal(renewed.cert.NotAfter) || renewed.cert.Equal(admin.cert) {
		t.Error("the viewer CA was not renewed with the admin CA, under the same key")
	}

	for _, role := range []Role{Admin, Viewer} {
		viewer = issue(t, must(Load(dir, Viewer)), Subject{Name: "alice", Client: true})
		own := must(NewCA(role, now))
		if err := errors.Join(os.WriteFile(CertPath(dir, role), own.Cert, 0o600), os.WriteFile(filepath.Join(dir, role.keyFile()), own.Key, 0o600)); err != nil {
			t.Fatal(err)
		}
		if verifies(must(Load(dir, Viewer)), viewer) {
			t.Errorf("a viewer outlived the replacement of the %s CA", role)
		}
	}
}

func TestTheFormatOfAnRSAKeyFileDoesNotChangeTheViewerCA(t *testing.T) {
	dir, key := t.TempDir(), must(rsa.GenerateKey(rand.Reader, 2048))
	if err := (Set{Admin: must(selfSign(&x509.Certificate{Subject: Admin.caName()}, key, time.Now()))}).Save(dir); err != nil {
		t.Fatal(err)
	}
	viewer := issue(t, must(Load(dir, Viewer)), Subject{Name: "alice", Client: true})
	pkcs8 := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))})
	if err := os.WriteFile(filepath.Join(dir, Admin.keyFile()), pkcs8, 0o600); err != nil {
		t.Fatal(err)
	}
	if !verifies(must(Load(dir, Viewer)), viewer) {
		t.Error("the viewer is refused")
	}
}

func TestAViewerCAOfOnesOwnMayNotSpeakForAnotherRole(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	cas := open(t, dir, now)
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	intermediate := func(parent *CA) KeyPair {
		template := &x509.Certificate{Subject: Viewer.caName(), NotAfter: now.Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
		return KeyPair{Cert: must(sign(template, key.Public(), parent.cert, parent.signer)), Key: must(keyutil.MarshalPrivateKeyToPEM(key))}
	}
	write := func(role Role, pair KeyPair) {
		if err := errors.Join(os.WriteFile(CertPath(dir, role), pair.Cert, 0o600), os.WriteFile(filepath.Join(dir, role.keyFile()), pair.Key, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	company := intermediate(must(NewCA("company", now)))
	write(Viewer, company)
	if _, err := Load(dir, Viewer); err != nil {
		t.Errorf("an intermediate of an unrelated CA: %v", err)
	}
	write(Balancer, company)
	for name, test := range map[string]struct {
		viewer KeyPair
		other  Role
	}{
		"a copy":                    {cas[Admin].KeyPair, Admin},
		"an intermediate":           {intermediate(cas[Replica]), Replica},
		"a copy of an intermediate": {company, Balancer},
	} {
		write(Viewer, test.viewer)
		if _, err := Load(dir, Viewer); err == nil || !strings.Contains(err.Error(), test.other.certFile()) {
			t.Errorf("%s: got %v, want an error that names %s", name, err, test.other.certFile())
		}
	}
}
