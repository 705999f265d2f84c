package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// wantRows lists a resource as kubectl does, and wants one row for each of these beginnings.
func (s *testNamespace) wantRows(namespace, resource, fieldSelector string, want ...string) {
	s.Helper()
	body, err := s.server.client.PeeringV1alpha1().RESTClient().Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).
		Param("fieldSelector", fieldSelector).SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").DoRaw(s.Context())
	must(s.T, err)
	var table metav1.Table
	must(s.T, json.Unmarshal(body, &table))
	if !slices.EqualFunc(table.Rows, want, func(row metav1.TableRow, want string) bool {
		return strings.HasPrefix(fmt.Sprintln(row.Cells...), want)
	}) {
		s.Errorf("%s with %s: got %s, want %q", resource, fieldSelector, body, want)
	}
}

func TestTheServerFillsInAnInvitationAndNobodyChangesIt(t *testing.T) {
	t.Parallel()
	urls := []string{"https://peers.example.com:8443"}
	s := newServer(t, func(o *options.Options) { o.JoinURLs = urls }).newNamespace(t)
	invitations := s.server.client.PeeringV1alpha1().Invitations(s.name)
	ca, err := pki.Load(datadir.PKI(s.server.dir), pki.Serving)
	must(t, err)
	forged := &v1alpha1.Invitation{
		ObjectMeta: metav1.ObjectMeta{Name: "a"},
		Spec:       v1alpha1.InvitationSpec{Role: "peer", SecretHash: join.HashSecret("secret")},
		Status:     v1alpha1.InvitationStatus{Used: -5, CAHash: "x", InviteTime: &metav1.MicroTime{Time: time.Now().Add(time.Hour)}},
	}
	var stored *v1alpha1.Invitation
	for _, dryRun := range [][]string{{metav1.DryRunAll}, nil} {
		s.wantStoredLevel("")
		stored, err = invitations.Create(t.Context(), forged, metav1.CreateOptions{DryRun: dryRun})
		must(t, err)
		status := stored.Status
		if !slices.Equal(status.ServerURLs, urls) || status.CAHash != ca.KeyHash() || status.Used != 0 || status.InviteTime.After(time.Now()) ||
			status.ExpirationTime.Sub(status.InviteTime.Time).Truncate(time.Second) != time.Hour {
			t.Errorf("with the dry run %q, the status is %+v", dryRun, status)
		}
	}
	s.wantStoredLevel("2")
	s.wantRows(s.name, "invitations", "spec.role=peer,spec.provider=", "a peer <none> 0/1 in ")
	s.wantRows(s.name, "invitations", "spec.role=balancer")

	patch := func(body string, subresource ...string) (*v1alpha1.Invitation, error) {
		return invitations.Patch(t.Context(), "a", types.MergePatchType, []byte(body), metav1.PatchOptions{}, subresource...)
	}
	_, err = patch(`{"spec": {"uses": 2}}`)
	wantError(t, err, apierrors.IsInvalid, "make a new invitation")
	_, err = patch(`{"status": {"expirationTime": null}}`, "status")
	wantError(t, err, apierrors.IsForbidden, "only the server")
	labelled, err := patch(`{"metadata": {"labels": {"rack": "1"}}, "status": {"expirationTime": null}}`)
	must(t, err)
	if diff := cmp.Diff(stored.Status, labelled.Status); diff != "" || labelled.Labels["rack"] != "1" {
		t.Errorf("the labels are %v, and the status changed by: %s", labelled.Labels, diff)
	}
}

func TestAnAdminMayDeleteACredentialAndNotWriteOne(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	calls := joinCalls{s}
	token := calls.newToken(v1alpha1.InvitationSpec{Role: "peer"})
	calls.joined(token, "db-1")
	credentials := calls.api().Credentials(s.name)
	s.wantRows(s.name, "credentials", "spec.role=peer,spec.invitation="+token.Invitation, "db-1 peer <none> "+token.Invitation+" in 2")
	s.wantRows(s.name, "credentials", "spec.provider=edge")

	_, err := credentials.Create(t.Context(), &v1alpha1.Credential{ObjectMeta: metav1.ObjectMeta{Name: "db-2"}, Spec: calls.credential("db-1").Spec}, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsForbidden, "only the server")
	for _, name := range []string{"db-1", "db-2"} {
		manifest := fmt.Appendf(nil, `{"apiVersion": %q, "kind": "Credential", "metadata": {"name": %q, "finalizers": ["example.com/keep"]}}`, v1alpha1.SchemeGroupVersion, name)
		_, err = credentials.Patch(t.Context(), name, types.ApplyPatchType, manifest, metav1.PatchOptions{FieldManager: "test"})
		wantError(t, err, apierrors.IsForbidden, "only the server")
	}
	must(t, credentials.Delete(t.Context(), "db-1", metav1.DeleteOptions{}))
}

func TestTheServerDatesARevocationAndNobodyChangesIt(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	revocations, before := s.server.client.PeeringV1alpha1().Revocations(), time.Now().Truncate(time.Microsecond)
	stored, err := revocations.Create(t.Context(), &v1alpha1.Revocation{
		ObjectMeta: metav1.ObjectMeta{Name: s.name},
		Spec:       v1alpha1.RevocationSpec{Role: "peer", Namespace: s.name, Name: "db-1"},
		Status:     v1alpha1.RevocationStatus{RevocationTime: &metav1.MicroTime{Time: before.Add(time.Hour)}, RemovalTime: new(metav1.Now())},
	}, metav1.CreateOptions{})
	must(t, err)
	if at := stored.Status.RevocationTime.Time; at.Before(before) || at.After(time.Now()) || stored.Status.RemovalTime != nil {
		t.Errorf("the status is %+v", stored.Status)
	}
	s.wantRows("", "revocations", "spec.role=peer,spec.name=db-1,spec.namespace="+s.name, s.name+" peer "+s.name+"/db-1 ")

	_, err = revocations.Patch(t.Context(), s.name, types.MergePatchType, []byte(`{"spec": {"name": "db-2"}}`), metav1.PatchOptions{})
	wantError(t, err, apierrors.IsInvalid, "make a new revocation")
	_, err = revocations.Patch(t.Context(), s.name, types.MergePatchType, []byte(`{"status": {"removalTime": "2030-01-01T00:00:00Z"}}`), metav1.PatchOptions{}, "status")
	wantError(t, err, apierrors.IsForbidden, "only the server")
}

// "kubectl delete peering --all" must not lift a revocation.
func TestTheKindsThatControlAccessAreInNoCategory(t *testing.T) {
	t.Parallel()
	list, err := shared.client.Discovery().ServerResourcesForGroupVersion(v1alpha1.SchemeGroupVersion.String())
	must(t, err)
	var found []string
	for _, resource := range list.APIResources {
		if len(resource.Categories) == 0 && !strings.Contains(resource.Name, "/") {
			found = append(found, fmt.Sprint(resource.Name, " ", resource.Namespaced))
		}
	}
	for _, want := range []string{"invitations true", "credentials true", "revocations false"} {
		if !slices.Contains(found, want) {
			t.Errorf("%q is not among %q", want, found)
		}
	}
}

func TestAViewerReadsWhoHasJoinedAndNoInvitations(t *testing.T) {
	t.Parallel()
	viewer := viewerClient(t, shared.dir)
	for resource, want := range map[string]int{
		"lbproviders": http.StatusOK, "credentials": http.StatusOK, "revocations": http.StatusOK, "invitations": http.StatusForbidden,
	} {
		path := "/apis/" + v1alpha1.SchemeGroupVersion.String() + "/" + resource
		if read, write := statusOf(t, viewer, http.MethodGet, path, http.Header{}), statusOf(t, viewer, http.MethodPost, path, http.Header{}); read != want || write != http.StatusForbidden {
			t.Errorf("%s: reading gives %d, and writing %d", resource, read, write)
		}
	}
}
