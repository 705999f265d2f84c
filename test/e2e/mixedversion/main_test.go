//go:build e2e

package mixedversion

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait for leases, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}

const (
	// withoutBindings makes a replica behave like a release that does not have LBBinding.
	withoutBindings = "--runtime-config=peering.peer-apiserver.io/v1alpha1/lbbindings=false"

	apiPath      = "/apis/peering.peer-apiserver.io/v1alpha1"
	bindingsPath = apiPath + "/namespaces/default/lbbindings"

	reroutedRequests = "peer_apiserver_rerouted_requests_total"
)

func replicaPeerName(address string, port int) string {
	return fmt.Sprintf("peer-apiserver-%s-%d", strings.ReplaceAll(address, ".", "-"), port)
}

// awaitRegistered waits until the replicas' own PeerEndpoints are Ready.
func awaitRegistered(t *testing.T, replicas ...*framework.Server) {
	t.Helper()
	for _, replica := range replicas {
		replica.Await(t, replica.Name+" to register", func() error {
			peer, err := replica.Direct.Peering.PeerEndpoints("peer-system").Get(t.Context(), replicaPeerName(replica.Address, replica.Port), metav1.GetOptions{})
			if err == nil && (peer.Labels[v1alpha1.LabelRole] == "" || !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady)) {
				err = fmt.Errorf("it has the labels %v and the conditions %+v", peer.Labels, peer.Status.Conditions)
			}
			return err
		})
	}
}

type answer struct {
	code   int
	header http.Header
	body   string
}

// get makes one request with no retry. headers alternates names and values.
func get(t *testing.T, client *framework.Client, path string, headers ...string) answer {
	t.Helper()
	httpClient, err := rest.HTTPClientFor(client.Config)
	framework.Must(t, err)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, client.Config.Host+path, nil)
	framework.Must(t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	response, err := httpClient.Do(req)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	framework.Must(t, err)
	return answer{response.StatusCode, response.Header, string(body)}
}

func (a answer) is(code int) error {
	if a.code != code {
		return fmt.Errorf("got %d, want %d: %s", a.code, code, a.body)
	}
	if code == http.StatusServiceUnavailable && a.header.Get("Retry-After") == "" {
		return fmt.Errorf("503 has no Retry-After: %s", a.body)
	}
	return nil
}

func awaitStatus(t *testing.T, client *framework.Client, path string, code int) {
	t.Helper()
	framework.Eventually(t, "GET "+path, func() error { return get(t, client, path).is(code) })
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("want %q in:\n%s", want, got)
	}
}
