package pki

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

func open(t *testing.T, dir string, now time.Time) Set {
	t.Helper()
	set, err := Open(dir, now)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func issue(t *testing.T, ca *CA, subject Subject) *x509.Certificate {
	t.Helper()
	pair, err := ca.Issue(subject, time.Hour)
	if err != nil {
		t.Fatal(err)
	}
	certs, err := certutil.ParseCertsPEM(pair.Cert)
	if err != nil {
		t.Fatal(err)
	}
	return certs[0]
}

func trusts(ca *CA, cert *x509.Certificate) bool {
	_, err := cert.Verify(x509.VerifyOptions{Roots: ca.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	return err == nil
}

func TestEachRoleTrustsOnlyItsOwnCertificates(t *testing.T) {
	dir := t.TempDir()
	first, reopened := open(t, dir, time.Now()), open(t, dir, time.Now())
	for issuer := range first {
		cert := issue(t, first[issuer], Subject{Name: "admin", Client: true})
		for verifier := range reopened {
			if got := trusts(reopened[verifier], cert); got != (issuer == verifier) {
				t.Errorf("%s trusts a certificate from %s: %v", verifier, issuer, got)
			}
		}
	}
}

func TestAnAgeingCAIsRenewedAndStillTrustsWhatItIssued(t *testing.T) {
	dir := t.TempDir()
	old := open(t, dir, time.Now().AddDate(-7, 0, 0))[PeerRole]
	renewed := open(t, dir, time.Now())[PeerRole]
	if !renewed.cert.NotAfter.After(old.cert.NotAfter) {
		t.Error("it was not renewed")
	}
	subject := Subject{Name: "a", Client: true}
	if !trusts(renewed, issue(t, old, subject)) || !trusts(old, issue(t, renewed, subject)) {
		t.Error("the old and the new do not trust each other's certificates")
	}
}

func TestAWrongClockSpoilsNoCA(t *testing.T) {
	now := time.Now()
	for name, starts := range map[string][]time.Time{
		"made years ahead, and never renewed": {now.AddDate(5, 0, 0)},
		"made decades ahead":                  {now.AddDate(70, 0, 0), now},
		"made in 1970":                        {time.Unix(0, 0), now},
		"last opened decades ahead":           {now, now.AddDate(70, 0, 0)},
		"last opened in 1970":                 {now, time.Unix(0, 0)},
	} {
		dir := t.TempDir()
		first := open(t, dir, starts[0])[PeerRole]
		last := open(t, dir, starts[len(starts)-1])[PeerRole]
		if !trusts(last, issue(t, last, Subject{Name: "a", Client: true})) {
			t.Errorf("%s: it is valid from %v until %v", name, last.cert.NotBefore, last.cert.NotAfter)
		}
		if !bytes.Equal(first.Key, last.Key) {
			t.Errorf("%s: it has another key", name)
		}
	}
}

func TestACredentialIsIssuedAgainWhenTheClockIsSet(t *testing.T) {
	ca := open(t, t.TempDir(), time.Now())[Serving]
	for age, want := range map[time.Duration]bool{-2 * time.Hour: true, time.Hour: false, 9 * time.Hour: true} {
		synctest.Test(t, func(t *testing.T) {
			// A bubble's clock starts in the year 2000.
			ca, err := ca.renewed(time.Now())
			if err != nil {
				t.Fatal(err)
			}
			c := Credential{Path: filepath.Join(t.TempDir(), "tls.pem"), CA: ca, Lifetime: 24 * time.Hour, issuedAt: time.Now().Add(-age)}
			go c.KeepFresh(t.Context())
			synctest.Wait()
			if _, err := os.Stat(c.Path); (err == nil) != want {
				t.Errorf("issued %v ago by the clock: got %v, want a renewal: %v", age, err, want)
			}
		})
	}
}

func TestRenewalKeepsTheNameAndKeyIDOfAnOperatorsCA(t *testing.T) {
	// OpenSSL writes names as UTF8String, and Go as PrintableString.
	commonName := asn1.RawValue{Tag: asn1.TagUTF8String, Bytes: []byte("operator")}
	template := &x509.Certificate{
		Subject:      pkix.Name{ExtraNames: []pkix.AttributeTypeAndValue{{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: commonName}}},
		SubjectKeyId: []byte("the operator's"),
		NotBefore:    time.Now().AddDate(-7, 0, 0), NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true,
	}
	key := open(t, t.TempDir(), time.Now())[PeerRole].signer
	old, err := parseCA(KeyPair{Cert: must(sign(template, key.Public(), template, key)), Key: must(keyutil.MarshalPrivateKeyToPEM(key))})
	if err != nil {
		t.Fatal(err)
	}
	renewed, err := old.renewed(time.Now())
	if err != nil || renewed == old {
		t.Fatalf("it was not renewed: %v", err)
	}
	cert := issue(t, old, Subject{Name: "a", Client: true})
	if !trusts(renewed, cert) || !renewed.NamedAsIssuerOf(cert) {
		t.Error("it no longer knows what it issued")
	}
	if !bytes.Equal(renewed.cert.SubjectKeyId, cert.AuthorityKeyId) {
		t.Error("its key ID, by which OpenSSL finds an issuer, has changed")
	}
}

func TestACAWithNoKeyIsNeverReplaced(t *testing.T) {
	dir := t.TempDir()
	before := open(t, dir, time.Now())[Admin].Cert
	if err := os.Remove(filepath.Join(dir, Admin.keyFile())); err != nil {
		t.Fatal(err)
	}
	_, err := Open(dir, time.Now())
	if after, _ := os.ReadFile(CertPath(dir, Admin)); err == nil || !bytes.Equal(before, after) {
		t.Errorf("got %v", err)
	}
}

func TestWhatASecretHasWins(t *testing.T) {
	first, second, secret := open(t, t.TempDir(), time.Now()), open(t, t.TempDir(), time.Now()), map[string][]byte{}
	if _, changed, err := first.MergeInto(secret, time.Now()); err != nil || !changed {
		t.Fatalf("an empty Secret: changed is %v, %v", changed, err)
	}
	agreed, changed, err := second.MergeInto(secret, time.Now())
	if err != nil || changed || !bytes.Equal(agreed[Serving].Cert, first[Serving].Cert) {
		t.Errorf("a full Secret: changed is %v, %v", changed, err)
	}
}

func TestAPeersRightsSurviveItsCertificate(t *testing.T) {
	want := Peer{
		Namespace: "db", Name: "db-1.example", Labels: labels.Set{"example.com/app": "db", "empty": ""},
		Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")},
	}
	got, err := PeerOf(issue(t, open(t, t.TempDir(), time.Now())[PeerRole], want.Subject()))
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzPeerOfReadsWhatSubjectWrites(f *testing.F) {
	f.Add("namespace=a&name=b&labels=k%3Dv&address=::ffff:192.0.2.1")
	f.Add("namespace=a%26name%3Dc&name=b")
	f.Fuzz(func(t *testing.T, query string) {
		peer, err := PeerOf(&x509.Certificate{URIs: []*url.URL{{Scheme: peerScheme, RawQuery: query}}})
		if err != nil {
			return
		}
		if again, err := PeerOf(peer.Subject().template()); err != nil || !reflect.DeepEqual(again, peer) {
			t.Errorf("%+v became %+v, %v", peer, again, err)
		}
	})
}
