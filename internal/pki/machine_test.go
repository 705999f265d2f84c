package pki

import (
	"crypto/x509"
	"errors"
	"net/netip"
	"net/url"
	"reflect"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	certutil "k8s.io/client-go/util/cert"
)

func certificateFor(t *testing.T, subject Subject) *x509.Certificate {
	t.Helper()
	ca, err := NewCA(PeerRole, time.Now())
	if err != nil {
		t.Fatal(err)
	}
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

func TestAMachineSurvivesItsCertificate(t *testing.T) {
	invited := time.Date(2027, 1, 2, 3, 4, 5, 678901000, time.UTC)
	for _, want := range []Machine{
		{Namespace: "prod", Name: "db-1.example.com", MaxWeight: 1, Invitation: "a", InviteTime: invited, JoinTime: invited.Add(time.Microsecond)},
		{
			Namespace: "peer-system", Name: "lb-1", Provider: "edge", MaxWeight: 256, InviteTime: invited, JoinTime: invited,
			Labels: labels.Set{"example.com/app": "db", "empty": ""},
			CIDRs:  []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32")},
		},
	} {
		cert := certificateFor(t, want.Subject())
		if got, err := MachineOf(cert); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v, want %+v", got, err, want)
		}
		if peer, err := PeerOf(cert); err == nil {
			t.Errorf("the first release would accept %s as %+v, with no limits", want.Name, peer)
		}
	}
}

func TestOnlyABalancerHostCanServeAndOnlyUnderItsOwnName(t *testing.T) {
	peer := certificateFor(t, Machine{Namespace: "prod", Name: "a"}.Subject())
	if !reflect.DeepEqual(peer.ExtKeyUsage, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}) || len(peer.DNSNames) > 0 {
		t.Errorf("a peer has the usages %v and the names %q", peer.ExtKeyUsage, peer.DNSNames)
	}
	host := certificateFor(t, Machine{Namespace: "peer-system", Name: "a", Provider: "edge"}.Subject())
	for name, want := range map[string]bool{
		BalancerServerName("edge", "a"): true, BalancerServerName("edge", "b"): false, BalancerServerName("core", "a"): false, "a": false,
	} {
		if err := host.VerifyHostname(name); (err == nil) != want {
			t.Errorf("for %s: %v", name, err)
		}
	}
}

func TestAnIssuedCertificateIsNoMachinesAndKnowsItsSecond(t *testing.T) {
	before := time.Now().Truncate(time.Second)
	for _, subject := range []Subject{Peer{Namespace: "prod", Name: "a"}.Subject(), {Name: "lb", Hosts: []string{"lb"}}} {
		cert := certificateFor(t, subject)
		if _, err := MachineOf(cert); !errors.Is(err, ErrNotMachine) {
			t.Errorf("%s: got %v", subject.Name, err)
		}
		if issued := IssueTime(cert); issued.Before(before) || issued.After(time.Now()) {
			t.Errorf("%s was issued at %v, want it from %v until now", subject.Name, issued, before)
		}
	}
}

func FuzzMachineOf(f *testing.F) {
	f.Add(Machine{Namespace: "a", Name: "b", CIDRs: []netip.Prefix{netip.MustParsePrefix("::/0")}}.Subject().uri.RawQuery)
	for _, query := range []string{"", "machine=null", "machine={}", `machine={"name":"b"}`, "machine=%zz"} {
		f.Add(query)
	}
	f.Fuzz(func(t *testing.T, query string) {
		m, err := MachineOf(&x509.Certificate{URIs: []*url.URL{{Scheme: machineScheme, RawQuery: query}}})
		if errors.Is(err, ErrNotMachine) || err == nil && (m.Namespace == "" || m.Name == "") {
			t.Errorf("got %+v, %v", m, err)
		}
	})
}
