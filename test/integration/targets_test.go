package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func (s *testNamespace) targetsPath(binding string) string {
	return "/apis/" + v1alpha1.SchemeGroupVersion.String() + "/namespaces/" + s.name + "/lbbindings/" + binding + "/targets"
}

func (s *testNamespace) getTargets(binding, query string) ([]byte, error) {
	result := s.server.client.Discovery().RESTClient().Get().RequestURI(s.targetsPath(binding) + query).Do(s.Context())
	body, _ := result.Raw()
	return body, result.Error()
}

// targetsAre checks a binding's targets, each as "NAMESPACE/NAME ready=READY".
func (s *testNamespace) targetsAre(binding string, want ...string) func() error {
	return func() error {
		body, err := s.getTargets(binding, "")
		if err != nil {
			return err
		}
		var groups []struct{ Labels map[string]string }
		must(s.T, json.Unmarshal(body, &groups))
		var got []string
		for _, g := range groups {
			got = append(got, fmt.Sprintf("%s/%s ready=%s", g.Labels["__meta_peer_namespace"], g.Labels["__meta_peer_name"], g.Labels["__meta_peer_ready"]))
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("got the targets %q, want %q", got, want)
		}
		return nil
	}
}

func TestTargetsAreTheSelectedPeersOfTheNamespace(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	// Its keys in storage start like those of s.
	neighbour := &testNamespace{T: t, server: shared, name: s.name + "-x"}
	neighbour.addPeer("theirs")
	s.addPeer("b", leased(600))
	s.addPeer("a")
	s.addPeer("unselected")
	s.patchPeer("unselected", `{"metadata": {"labels": null}}`)
	s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.Provider = "absent" })
	s.addBinding("all", func(spec *v1alpha1.LBBindingSpec) { spec.PeerSelector = &metav1.LabelSelector{} })

	selected := []string{s.key("a") + " ready=true", s.key("b") + " ready=false"}
	eventually(t, s.targetsAre("web", selected...))
	eventually(t, s.targetsAre("all", append(selected, s.key("unselected")+" ready=true")...))
	_, err := neighbour.getTargets("web", "")
	wantError(t, err, apierrors.IsNotFound, `"web" not found`)
}

func TestNoTargetsAreAnEmptyJSONListForAnyAcceptHeader(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addBinding("web")
	eventually(t, s.targetsAre("web"))
	viewer := viewerClient(t, shared.dir)
	for _, accept := range []string{"", "application/json", "*/*", "text/plain;version=0.0.4", "application/vnd.kubernetes.protobuf"} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, shared.config.Host+s.targetsPath("web"), nil)
		must(t, err)
		request.Header.Set("Accept", accept)
		response, err := viewer.Do(request)
		must(t, err)
		body, err := io.ReadAll(response.Body)
		must(t, err)
		must(t, response.Body.Close())
		if got, want := fmt.Sprintf("%d %s %s", response.StatusCode, response.Header.Get("Content-Type"), body), "200 application/json []"; got != want {
			t.Errorf("Accept %q: got %q, want %q", accept, got, want)
		}
	}
}

func TestTargetsExplainABadRequest(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addBinding("nodes", func(spec *v1alpha1.LBBindingSpec) {
		spec.PeerSelector, spec.NodeSelector = nil, &metav1.LabelSelector{}
	})
	s.addBinding("web")
	eventually(t, s.targetsAre("web"))

	_, err := s.getTargets("web", "?port=70000")
	wantError(t, err, apierrors.IsBadRequest, `port is "70000"`)
	_, err = s.getTargets("nodes", "")
	wantError(t, err, apierrors.IsBadRequest, "selects Nodes")
}

func TestMachinesMayNotReadTargets(t *testing.T) {
	t.Parallel()
	s, system := shared.newNamespace(t), &testNamespace{T: t, server: shared, name: options.SystemNamespace}
	// A machine may read its own record, so it is named like the binding.
	for _, machine := range []*testNamespace{s.asJoined("web", webLimits), hostOf(system, "targets", "web")} {
		_, err := machine.getTargets("web", "")
		wantError(t, err, apierrors.IsForbidden, "lbbindings/targets")
	}
}

func TestTargetsAreInDiscoveryAndOpenAPI(t *testing.T) {
	t.Parallel()
	served, err := shared.client.Discovery().ServerResourcesForGroupVersion(v1alpha1.SchemeGroupVersion.String())
	must(t, err)
	if !slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool {
		return r.Name == "lbbindings/targets" && r.Namespaced && slices.Equal(r.Verbs, []string{"get"})
	}) {
		t.Errorf("discovery has %+v", served.APIResources)
	}
	for _, path := range []string{"/openapi/v2", "/openapi/v3/apis/" + v1alpha1.SchemeGroupVersion.String()} {
		document, err := shared.client.Discovery().RESTClient().Get().AbsPath(path).DoRaw(t.Context())
		must(t, err)
		if !strings.Contains(string(document), "/lbbindings/{name}/targets") {
			t.Errorf("%s lacks the subresource", path)
		}
	}
}
