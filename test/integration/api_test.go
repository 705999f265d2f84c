package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	applyv1alpha1 "github.com/peer-apiserver/peer-apiserver/pkg/generated/applyconfiguration/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
)

func TestSpecAndStatusAreWrittenSeparately(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	peer := s.addPeer("a")
	peer.Spec.Zone, peer.Labels["app"], peer.Status.Instance = "ignored", "ignored", &v1alpha1.InstanceStatus{Gone: true}
	peer, err := s.peers().UpdateStatus(t.Context(), peer, metav1.UpdateOptions{})
	must(t, err)
	if peer.Spec.Zone != "" || peer.Labels["app"] != "web" || peer.Generation != 1 {
		t.Errorf("a status write changed more: %+v", peer)
	}
	must(t, hasCondition(peer.Status.Conditions, "Ready", "False/InstanceGone"))

	peer.Spec.Zone, peer.Status.Instance = "a", nil
	peer, err = s.peers().Update(t.Context(), peer, metav1.UpdateOptions{})
	must(t, err)
	if peer.Status.Instance == nil || peer.Generation != 2 || peer.Status.ObservedGeneration != 2 {
		t.Errorf("after a spec write: %+v", peer)
	}
}

func TestListsSelectAndPaginateInProtobuf(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	for i := range 5 {
		s.addPeer(fmt.Sprint("p", i), func(spec *v1alpha1.PeerEndpointSpec) { spec.Zone = fmt.Sprint("z", i%2) })
	}
	config := rest.CopyConfig(shared.config)
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf
	peers := clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(s.name)

	var pages [][]string
	for options := (metav1.ListOptions{FieldSelector: "spec.zone=z0", Limit: 2}); ; {
		list, err := peers.List(t.Context(), options)
		must(t, err)
		var page []string
		for _, peer := range list.Items {
			page = append(page, peer.Name)
		}
		pages = append(pages, page)
		if options.Continue = list.Continue; list.Continue == "" {
			break
		}
	}
	if diff := cmp.Diff([][]string{{"p0", "p2"}, {"p4"}}, pages); diff != "" {
		t.Error(diff)
	}
	_, err := peers.List(t.Context(), metav1.ListOptions{FieldSelector: "spec.weight=1"})
	wantError(t, err, apierrors.IsBadRequest, "spec.zone")
}

type warnings []string

func (w *warnings) HandleWarningHeader(_ int, _, text string) { *w = append(*w, text) }

func TestApplyKeepsValuesAsTypedAndCausesNoDrift(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	var warned warnings
	config := rest.CopyConfig(shared.config)
	config.WarningHandler = &warned
	peers := clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(s.name)
	manifest := applyv1alpha1.PeerEndpoint("a", s.name).WithSpec(applyv1alpha1.PeerEndpointSpec().
		WithAddresses("2001:DB8:0::1").WithPorts(applyv1alpha1.PeerPort().WithPort(80)))

	_, err := peers.Apply(t.Context(), manifest, metav1.ApplyOptions{FieldManager: "git", DryRun: []string{metav1.DryRunAll}})
	must(t, err)
	must(t, s.peerGone("a")())
	first, err := peers.Apply(t.Context(), manifest, metav1.ApplyOptions{FieldManager: "git"})
	must(t, err)
	second, err := peers.Apply(t.Context(), manifest, metav1.ApplyOptions{FieldManager: "git"})
	must(t, err)
	if first.Spec.Addresses[0] != "2001:DB8:0::1" || second.ResourceVersion != first.ResourceVersion {
		t.Errorf("stored %v, and applied again went from version %s to %s", first.Spec.Addresses, first.ResourceVersion, second.ResourceVersion)
	}
	if len(warned) == 0 || !strings.Contains(warned[0], "2001:db8::1") {
		t.Errorf("the warnings are %q", warned)
	}
	manifest.Spec.WithAddresses("192.0.2.1")
	_, err = peers.Apply(t.Context(), manifest, metav1.ApplyOptions{FieldManager: "other"})
	wantError(t, err, apierrors.IsConflict, "git")
}

func TestProviderIsDefaultedAndThenImmutable(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	binding := newBinding("web")
	binding.Spec.Provider = ""
	binding, err := s.bindings().Create(t.Context(), binding, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	must(t, err)
	if binding.Spec.Provider != "proxy" {
		t.Errorf("the provider is %q", binding.Spec.Provider)
	}
	must(t, hasCondition(binding.Status.Conditions, "Ready", "Unknown/Pending"))

	s.addBinding("web")
	_, err = s.bindings().Patch(t.Context(), "web", types.MergePatchType, []byte(`{"spec":{"provider":"proxy"}}`), metav1.PatchOptions{})
	wantError(t, err, apierrors.IsInvalid, "spec.provider", "immutable")
}

func TestOnlyTheServerMaySetRoleLabelsAndServiceOrigins(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	peer := newPeer("a")
	peer.Labels[v1alpha1.LabelRole] = v1alpha1.RolePeerAPIServer
	_, err := s.peers().Create(t.Context(), peer, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsForbidden, v1alpha1.LabelRole)

	binding := newBinding("web")
	binding.Spec.Service = &v1alpha1.ServiceOrigin{Name: "web", UID: "1"}
	_, err = s.bindings().Create(t.Context(), binding, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsForbidden, "spec.service")

	system := &testNamespace{T: t, server: shared, name: "peer-system"}
	name := "peer-apiserver-127-0-0-1-" + shared.config.Host[strings.LastIndex(shared.config.Host, ":")+1:]
	eventually(t, system.peerIs(name, "Ready", "True/Ready"))
	system.patchPeer(name, `{"metadata":{"labels":{"rack":"4"}}}`)
	wantError(t, system.heartbeat(name, v1alpha1.PeerLeaseSpec{Holder: "x", TakeOver: true}), apierrors.IsForbidden)
	_, err = system.peers().Patch(t.Context(), name, types.MergePatchType, []byte(`{"spec":{"addresses":["192.0.2.1"]}}`), metav1.PatchOptions{})
	wantError(t, err, apierrors.IsForbidden, "spec.drain")
}

func TestTablesShowTheDefaultColumns(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", func(spec *v1alpha1.PeerEndpointSpec) { spec.Version, spec.Ports[0].Port = "16.4", 1 })
	s.addPeer("b", leased(600))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	for path, want := range map[string]string{
		"peerendpoints/a": "Name=a Address=127.0.0.1 Ports=http=1/TCP Ready=True Reason=Ready Version=16.4 ",
		"lbbindings/web":  "Name=web Provider=fake Address=lb.example.com Backends=1/2 Ready=True Reason=Ready ",
	} {
		eventually(t, func() error {
			data, err := shared.client.Discovery().RESTClient().Get().AbsPath("/apis", v1alpha1.SchemeGroupVersion.String(), "namespaces", s.name, path).
				SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").DoRaw(t.Context())
			must(t, err)
			var table metav1.Table
			must(t, json.Unmarshal(data, &table))
			var got string
			for i, column := range table.ColumnDefinitions {
				if column.Priority == 0 && column.Name != "Age" {
					got += fmt.Sprintf("%s=%v ", column.Name, table.Rows[0].Cells[i])
				}
			}
			if got != want {
				return fmt.Errorf("%s shows %q, want %q", path, got, want)
			}
			return nil
		})
	}
}

func TestGeneratedClientsKnowTheSchema(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	manifest := applyv1alpha1.PeerEndpoint("a", s.name).WithSpec(applyv1alpha1.PeerEndpointSpec().WithAddresses("192.0.2.1"))
	for name, client := range map[string]clientset.Interface{"real": shared.client, "fake": fake.NewClientset()} {
		peers := client.PeeringV1alpha1().PeerEndpoints(s.name)
		_, err := peers.Apply(t.Context(), manifest, metav1.ApplyOptions{FieldManager: "git"})
		must(t, err)
		peer, err := peers.Patch(t.Context(), "a", types.MergePatchType, []byte(`{"spec":{"drain":true}}`), metav1.PatchOptions{FieldManager: "operator"})
		must(t, err)
		extracted, err := applyv1alpha1.ExtractPeerEndpoint(peer, "git")
		must(t, err)
		if diff := cmp.Diff(manifest, extracted); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
	}
}
