package revocation

import (
	"crypto/x509"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var noon = time.Date(2027, 1, 1, 12, 0, 0, 0, time.UTC)

func revoked(role pki.Role, namespace, name string, at time.Time) *v1alpha1.Revocation {
	return &v1alpha1.Revocation{
		Spec:   v1alpha1.RevocationSpec{Role: v1alpha1.CredentialRole(role), Namespace: namespace, Name: name},
		Status: v1alpha1.RevocationStatus{RevocationTime: &metav1.MicroTime{Time: at}},
	}
}

func listOf(revocations ...*v1alpha1.Revocation) *List {
	l := &List{}
	l.Replace(revocations)
	return l
}

func issueNow(t *testing.T, subject pki.Subject) *x509.Certificate {
	t.Helper()
	ca, err := pki.NewCA(pki.PeerRole, time.Now())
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

func TestACertificateIsRefusedByItsRoleNameAndTime(t *testing.T) {
	invited := time.Now().Add(-time.Hour).Truncate(time.Microsecond)
	for name, test := range map[string]struct {
		role      pki.Role
		namespace string
		subject   pki.Subject
		joined    bool
	}{
		"an issued peer":  {pki.PeerRole, "prod", pki.Peer{Namespace: "prod", Name: "a"}.Subject(), false},
		"a joined peer":   {pki.PeerRole, "prod", pki.Machine{Namespace: "prod", Name: "a", InviteTime: invited}.Subject(), true},
		"an issued host":  {pki.Balancer, "", pki.Subject{Name: "a", Hosts: []string{"lb"}}, false},
		"a joined host":   {pki.Balancer, "", pki.Machine{Namespace: "peer-system", Name: "a", Provider: "edge", InviteTime: invited}.Subject(), true},
		"an issued admin": {pki.Admin, "", pki.Subject{Name: "a", Client: true}, false},
	} {
		cert, since := issueNow(t, test.subject), invited
		if !test.joined {
			since = pki.IssueTime(cert)
		}
		// For a joined machine, this certificate is a renewal from after the revocation.
		if listOf(revoked(test.role, test.namespace, "a", since)).Check(test.role, cert) == nil {
			t.Errorf("%s is accepted", name)
		}
		others := listOf(
			revoked(test.role, test.namespace, "a", since.Add(-time.Microsecond)), revoked(test.role, test.namespace, "b", since),
			revoked(pki.Viewer, "", "a", since), revoked(pki.PeerRole, "test", "a", since),
		)
		if err := others.Check(test.role, cert); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAListBarsWhatAnyOfItsRevocationsBars(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func() *v1alpha1.Revocation {
		r := revoked(pki.Balancer, "", string(rune('a'+random.IntN(2))), noon.Add(time.Duration(random.IntN(5))*time.Microsecond))
		if random.IntN(2) == 0 {
			r.Spec.Role, r.Spec.Namespace = v1alpha1.CredentialRolePeer, string(rune('x'+random.IntN(2)))
		}
		return r
	}
	var l List
	for range 2000 {
		var all []*v1alpha1.Revocation
		for range random.IntN(8) {
			all = append(all, pick())
		}
		l.Replace(all)
		asked := pick()
		want := slices.ContainsFunc(all, func(r *v1alpha1.Revocation) bool { return r.Spec == asked.Spec && !timeOf(r).Before(timeOf(asked)) })
		if got := l.Bars(pki.Role(asked.Spec.Role), asked.Spec.Namespace, asked.Spec.Name, timeOf(asked)); got != want {
			t.Fatalf("got %t for %v among %v", got, asked, all)
		}
	}
}

func TestOnlyRevokedHoldersAreToldAndOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l List
		told := make(chan string, 10)
		await := func(what, name string, since time.Time) (stop func()) {
			return l.AfterRevoked(Holder{newTarget(pki.Admin, "", name), since}, func(error) { told <- what })
		}
		defer await("old", "a", noon)()
		await("stopped", "a", noon)()
		stopSuccessor, stopOther := await("successor", "a", noon.Add(time.Second)), await("other", "b", noon)
		for range 2 {
			l.Replace([]*v1alpha1.Revocation{revoked(pki.Admin, "", "a", noon)})
		}
		defer await("late", "a", noon)()
		synctest.Wait()
		close(told)
		var got []string
		for what := range told {
			got = append(got, what)
		}
		if slices.Sort(got); !slices.Equal(got, []string{"late", "old"}) {
			t.Errorf("told %q", got)
		}
		stopSuccessor()
		if stopOther(); len(l.waiters) > 0 {
			t.Errorf("still waiting: %v", l.waiters)
		}
	})
}
