package integration

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// viewerClient issues PEM files from a data directory, and returns a client that has only those.
func viewerClient(t *testing.T, dataDir string) *http.Client {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "viewer")
	_, err := run(t, "issue", "viewer", "alice", "--data-dir", dataDir, "--format", "pem", "--output", dir)
	must(t, err)
	client, err := rest.HTTPClientFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{
		CAFile: filepath.Join(dir, "ca.crt"), CertFile: filepath.Join(dir, "tls.crt"), KeyFile: filepath.Join(dir, "tls.key"),
	}})
	must(t, err)
	return client
}

func statusOf(t *testing.T, client *http.Client, method, path string, header http.Header) int {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, shared.config.Host+path, nil)
	must(t, err)
	request.Header = header
	response, err := client.Do(request)
	must(t, err)
	must(t, response.Body.Close())
	return response.StatusCode
}

func TestAViewerReadsAndDoesNothingElse(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(600))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Programmed", "True/Programmed"))
	viewer := viewerClient(t, shared.dir)

	const group = "/apis/peering.peer-apiserver.io/v1alpha1"
	own, core := group+"/namespaces/"+s.name, "/api/v1/namespaces/"+s.name
	for _, path := range []string{
		"/metrics", "/version", "/api", "/api/v1", "/apis", group, "/openapi/v2", "/openapi/v3",
		group + "/peerendpoints", own + "/peerendpoints?watch=true", own + "/peerendpoints/a", own + "/peerendpoints/a/status", own + "/peerendpoints/a/lease",
		group + "/lbbindings", own + "/lbbindings?watch=true", own + "/lbbindings/web", own + "/lbbindings/web/status", own + "/lbbindings/web/backends",
		"/api/v1/events", core + "/events?watch=true", core,
	} {
		for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
			want := http.StatusForbidden
			if method == http.MethodGet {
				want = http.StatusOK
			}
			if got := statusOf(t, viewer, method, path, http.Header{}); got != want {
				t.Errorf("%s %s: got %d, want %d", method, path, got, want)
			}
		}
	}
	for _, request := range []string{
		"GET /debug/pprof/", "GET /debug/pprof/heap", "GET /debug/flags", "PUT /debug/flags/v", "GET /flagz", "GET /statusz",
		"GET " + group + "/unknowns", "GET " + own + "/peerendpoints/a/unknown",
	} {
		method, path, _ := strings.Cut(request, " ")
		if got := statusOf(t, viewer, method, path, http.Header{}); got != http.StatusForbidden {
			t.Errorf("%s: got %d, want it forbidden", request, got)
		}
	}
	asAdmin := http.Header{"Impersonate-User": {"root"}, "Impersonate-Group": {"peer-apiserver:admins"}}
	if got := statusOf(t, viewer, http.MethodGet, "/metrics", asAdmin); got != http.StatusForbidden {
		t.Errorf("kubectl --as: got %d, want it forbidden", got)
	}
}

func TestAViewerIsIssuedFromACopyOfTheCAsAndGoodOnlyForThem(t *testing.T) {
	t.Parallel()
	copied := t.TempDir()
	must(t, os.CopyFS(datadir.PKI(copied), os.DirFS(datadir.PKI(shared.dir))))
	if got := statusOf(t, viewerClient(t, copied), http.MethodGet, "/metrics", http.Header{}); got != http.StatusOK {
		t.Errorf("with the same CAs: got %d", got)
	}
	another, err := pki.NewCA(pki.Admin, time.Now())
	must(t, err)
	must(t, pki.Set{pki.Admin: another}.Save(datadir.PKI(copied)))
	if got := statusOf(t, viewerClient(t, copied), http.MethodGet, "/metrics", http.Header{}); got != http.StatusUnauthorized {
		t.Errorf("with another admin CA: got %d", got)
	}
}

func TestIssueViewerExplainsMistakes(t *testing.T) {
	t.Parallel()
	aggregated := t.TempDir()
	must(t, os.Mkdir(filepath.Join(aggregated, "run"), 0o700))
	must(t, datadir.WriteAccess(aggregated, datadir.Access{}))
	for want, flags := range map[string][]string{
		"must be kubeconfig or pem":  {"--format=p12"},
		"must name a directory":      {"--format=pem"},
		"only for a kubeconfig":      {"--format=pem", "--output", t.TempDir(), "--server", shared.config.Host},
		"no certificate authorities": {"--data-dir", t.TempDir()},
		"decides who is a viewer":    {"--data-dir", aggregated},
	} {
		_, err := run(t, append([]string{"issue", "viewer", "alice", "--data-dir", shared.dir}, flags...)...)
		wantError(t, err, nil, want)
	}
}
