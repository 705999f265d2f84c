package plugin

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// newFleet has the peer prod/db-1, a machine prod/web-1 that has joined and is off, a balancer host and a replica.
func newFleet() *fixture {
	system := func(name, role string) *v1alpha1.PeerEndpoint {
		return &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: systemNamespace, Name: name, Labels: map[string]string{v1alpha1.LabelRole: role}}}
	}
	return newFixture(
		dbPeer("db-1", v1alpha1.ReasonReady),
		&v1alpha1.Credential{ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "web-1"}, Spec: v1alpha1.CredentialSpec{Role: "peer"}},
		system("edge-1", v1alpha1.RoleBalancer), system("replica", v1alpha1.RolePeerAPIServer),
	)
}

func TestRevokeSaysWhatHappened(t *testing.T) {
	const unknown = ` has no PeerEndpoint and has not joined, so this matters only if "peer-apiserver issue" gave it a certificate` + "\n"
	for _, tc := range []struct{ args, object, who, rest string }{
		{"db-1", "peer-db-1-x", "the peer prod/db-1", "the peer prod/db-1 is removed\n"},
		{"credential/web-1", "peer-web-1-x", "the peer prod/web-1", "the peer prod/web-1 is removed\n"},
		{"edge-1 --role balancer", "balancer-edge-1-x", "the balancer host edge-1", "the balancer host edge-1 is removed\n"},
		{"alice@example.com --role viewer", "viewer-x", "the viewer alice@example.com", ""},
		{"admin --role admin", "admin-admin-x", "the admin admin",
			`Warning: that includes admin.kubeconfig; run "peer-apiserver issue admin", or restart the server, which writes a new one` + "\n"},
		{"edge-1", "peer-edge-1-x", "the peer prod/edge-1", "Warning: the peer prod/edge-1" + unknown +
			"  Did you mean: kubectl peering revoke edge-1 --role balancer\n  To undo it:   kubectl delete revocation peer-edge-1-x\n"},
		{"db-1 -n test", "peer-db-1-x", "the peer test/db-1", "Warning: the peer test/db-1" + unknown +
			"  Did you mean: kubectl peering revoke db-1 -n prod\n  To undo it:   kubectl delete revocation peer-db-1-x\n"},
		{"bd-1x", "peer-bd-1x-x", "the peer prod/bd-1x", "Warning: the peer prod/bd-1x" + unknown + "  To undo it:   kubectl delete revocation peer-bd-1x-x\n"},
		{"db1", "peer-db1-x", "the peer prod/db1", "Warning: the peer prod/db1" + unknown +
			"  Did you mean: kubectl peering revoke db-1 -n prod\n  To undo it:   kubectl delete revocation peer-db1-x\n"},
	} {
		f := newFleet()
		if err := f.run(t, "revoke "+tc.args); err != nil {
			t.Fatalf("%s: %v", tc.args, err)
		}
		want := "revocation/" + tc.object + " created: every certificate issued so far to " + tc.who + " is refused\n" + tc.rest
		if diff := cmp.Diff(want, f.stdout.String()+f.stderr.String()); diff != "" {
			t.Errorf("%s: %s", tc.args, diff)
		}
		stored, err := f.client.Revocations().Get(t.Context(), tc.object, metav1.GetOptions{})
		if err != nil || holder(stored.Spec).String() != tc.who || (stored.Spec.Namespace != "") != (stored.Spec.Role == "peer") {
			t.Errorf("%s stored %+v, %v", tc.args, stored, err)
		}
	}
}

// Whoever followed a suggestion here would revoke a healthy machine.
func TestRevokingAgainSuggestsNoOtherMachine(t *testing.T) {
	f := newFleet()
	earlier := &v1alpha1.Revocation{ObjectMeta: metav1.ObjectMeta{Name: "earlier"}, Spec: v1alpha1.RevocationSpec{Role: "balancer", Name: "edge-2"}}
	if _, err := f.client.Revocations().Create(t.Context(), earlier, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	err := f.run(t, "revoke edge-2 --role balancer")
	if want := "the balancer host edge-2 was revoked before, and has not come back\n"; err != nil || f.stderr.String() != want {
		t.Errorf("got %q and %v, want %q", &f.stderr, err, want)
	}
}

func TestRevokeRefusesWhatWouldRevokeNothing(t *testing.T) {
	for args, want := range map[string]string{
		"edge-1 -n peer-system":  "run: kubectl peering revoke edge-1 --role balancer",
		"replica -n peer-system": "revoke --role replica NAME",
		"db-1 --role server":     "--role must be one of",
		"db-1 db-2":              "one name, not 2",
		"db-1":                   "this server has no Revocations",
	} {
		f := newFleet()
		f.fail("create", "revocations", apierrors.NewGenericServerResponse(404, "POST", v1alpha1.Resource("revocations"), "", "", 0, true))
		expectError(t, f.run(t, "revoke "+args), want)
	}
}

func TestRevokeNeedsNoRightToRead(t *testing.T) {
	for resource, want := range map[string]string{"*": "", "revocations": "Warning: cannot confirm that the leader has removed the peer prod/db-1"} {
		f := newFleet()
		f.fail("get", resource, apierrors.NewForbidden(v1alpha1.Resource("any"), "", errors.New("no")))
		err := f.run(t, "revoke db-1")
		if got, _, _ := strings.Cut(f.stderr.String(), " ("); err != nil || got != want || strings.Contains(f.stdout.String(), "is removed") {
			t.Errorf("unable to read %s: got %q, %q and %v", resource, &f.stdout, &f.stderr, err)
		}
	}
}

func TestRevokeCompletesTheNamesOfTheRole(t *testing.T) {
	for args, want := range map[string]string{"": "db-1\nweb-1\n", "--role balancer ": "edge-1\n", "--role admin ": ""} {
		f := newFleet()
		err := f.run(t, "__complete revoke "+args)
		if got, _, _ := strings.Cut(f.stdout.String(), ":"); err != nil || got != want {
			t.Errorf("%q: got %q, %v", args, got, err)
		}
	}
}

func TestDrainPointsToTheNamespaceOfABalancerHost(t *testing.T) {
	expectError(t, newFleet().drain(t.Context(), targets{name: "edge-1"}, drainOptions{}), "for the balancer host edge-1, add -n peer-system")
}

func TestStatusShowsTheProvidersHosts(t *testing.T) {
	f := newFixture(dbBinding(), &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: dbBinding().Spec.Provider},
		Status:     v1alpha1.LBProviderStatus{Hosts: []v1alpha1.ProviderHost{{Name: "lb-1", Ready: true}, {Name: "lb-2", Reason: "Drained"}}},
	})
	if err := f.status(t.Context(), statusOptions{}); err != nil || !strings.Contains(f.stdout.String(), "\n  Hosts:     lb-1, lb-2 (Drained)\n") {
		t.Errorf("got %v and\n%s", err, &f.stdout)
	}
}
