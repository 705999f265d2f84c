package balancer

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// recorder stands in for the data plane, so that no address in these tests is ever used.
type recorder struct {
	hostlb.Provider
	last *provider.Request
}

func (r *recorder) Ensure(_ context.Context, request provider.Request) (provider.Status, error) {
	r.last = &request
	return provider.Status{}, nil
}

func (r *recorder) Delete(context.Context, provider.Balancer) error {
	r.last = nil
	return nil
}

func (r *recorder) Floating() []netip.Addr {
	if r.last == nil {
		return nil
	}
	return r.last.Spec.Floating
}

func (r *recorder) Spec(string) *provider.Spec {
	if r.last == nil {
		return nil
	}
	return &r.last.Spec
}

// ensureBody is the example in docs/remote-protocol.md.
const ensureBody = `{
  "term": 5, "sequence": 10,
  "id": "5f0c9b1e-7c55-5d0a-9d3e-0a4f6b1c2d3e", "namespace": "default", "name": "db",
  "spec": {"listeners": [{"name": "pg", "port": 15432, "protocol": "TCP", "targetPort": "pg"}]},
  "backends": [{"name": "db-1", "state": "Ready", "weight": 1, "addresses": ["192.0.2.11"],
                "ports": [{"name": "pg", "port": 5432, "protocol": "TCP"}]}]
}`

func newTestHandler(t testing.TB, dir string) (http.Handler, *recorder) {
	plane := &recorder{}
	return newTestHandlerWith(t, dir, plane, newTestAddresses(t, dir, plane)), plane
}

func newTestHandlerWith(t testing.TB, dir string, plane hostlb.Provider, addresses *addresses) http.Handler {
	fence, err := openFence(t.Context(), filepath.Join(dir, "term"), &statefile.Tracker{})
	must(t, err)
	return newHandler(plane, fence, addresses).routes()
}

func newTestAddresses(t testing.TB, dir string, plane hostlb.Provider) *addresses {
	addresses, err := openAddresses(t.Context(), config{options: options{stateDir: dir}}, plane, &statefile.Tracker{}, false)
	must(t, err)
	return addresses
}

type reply struct {
	protocol.Error
	provider.Status
}

func send(t testing.TB, h http.Handler, path, body string) (r reply) {
	t.Helper()
	response := httptest.NewRecorder()
	h.ServeHTTP(response, httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)))
	must(t, json.Unmarshal(response.Body.Bytes(), &r))
	if (response.Code == http.StatusOK) != (r.Code == "") {
		t.Errorf("status %d with code %q", response.Code, r.Code)
	}
	return r
}

func TestRequestsAreValidated(t *testing.T) {
	for _, test := range []struct {
		old, new string
		code     protocol.Code
		message  string
	}{
		{`{`, "\ufeff{\r\n", "", ""},
		{`"term"`, `"novel": 1, "term"`, "", ""},
		{`"weight"`, `"novel": 1, "weight"`, "", ""},
		{`"listeners"`, `"novel": 1, "listeners"`, protocol.CodeUnsupported, "spec.novel"},
		{`"listeners"`, `"algorithm": "Random", "listeners"`, protocol.CodeUnsupported, "spec.algorithm"},
		{`"listeners"`, `"addresses": ["0.0.0.0"], "listeners"`, protocol.CodeUnsupported, "spec.addresses"},
		{`"listeners"`, `"sourceRanges": [""], "listeners"`, protocol.CodeUnsupported, "spec.sourceRanges"},
		{`"listeners"`, `"healthCheck": {"httpGet": {"path": "/a\nb"}}, "listeners"`, protocol.CodeUnsupported, "httpGet.path"},
		{`"listeners"`, `"healthCheck": {"tcpSocket": {"send": "PING\r\n", "expect": "+PONG"}}, "listeners"`, "", ""},
		{`"listeners"`, `"healthCheck": {"tcpSocket": {"sendHex": "0g"}}, "listeners"`, protocol.CodeUnsupported, "tcpSocket.sendHex"},
		{`"listeners"`, `"healthCheck": {"tcpSocket": {"send": "a", "sendHex": "00"}}, "listeners"`, protocol.CodeUnsupported, "together with send"},
		{`"listeners"`, `"healthCheck": {"tcpSocket": {"expect": "` + strings.Repeat("a", 1025) + `"}}, "listeners"`, protocol.CodeUnsupported, "tcpSocket.expect"},
		{`15432`, `0`, protocol.CodeUnsupported, "spec.ports[0].port"},
		{`15432`, `70000`, protocol.CodeInvalid, "port"},
		{`5f0c9b1e`, `../5f0c9b1e`, protocol.CodeInvalid, "id"},
		{`"default"`, `"a b"`, protocol.CodeInvalid, "namespace"},
		{`"db-1"`, `"db;1"`, protocol.CodeInvalid, "backends[0]: name"},
		{`"Ready"`, `"Up"`, protocol.CodeInvalid, "backends[0]: state"},
		{`"weight": 1`, `"weight": 257`, protocol.CodeInvalid, "backends[0].weight"},
		{`"backends": [`, `"backends": [{"name": "db-1", "state": "Ready"}, `, protocol.CodeInvalid, "listed once"},
		{`"term"`, strings.Repeat(" ", protocol.MaxMessageBytes) + `"term"`, protocol.CodeInvalid, "too large"},
		{`{`, `{} {`, protocol.CodeInvalid, "cannot read"},
	} {
		h, plane := newTestHandler(t, t.TempDir())
		got := send(t, h, protocol.PathEnsure, strings.Replace(ensureBody, test.old, test.new, 1))
		if got.Code != test.code || !strings.Contains(got.Message, test.message) || (plane.last != nil) != (test.code == "") {
			t.Errorf("with %.60s: got %+v, want code %q about %q; applied: %v", test.new, got.Error, test.code, test.message, plane.last != nil)
		}
	}
}

func TestABackendWithABadAddressIsSkipped(t *testing.T) {
	h, plane := newTestHandler(t, t.TempDir())
	got := send(t, h, protocol.PathEnsure, strings.Replace(ensureBody, `"backends": [`, `"backends": [{"name": "bad", "state": "Ready", "addresses": ["224.0.0.1"]}, `, 1))
	if len(got.Skipped) != 1 || got.Skipped[0].Name != "bad" || got.Skipped[0].Reason != v1alpha1.ReasonUnusableAddress || len(plane.last.Backends) != 1 {
		t.Errorf("got %+v, and applied %+v", got, plane.last)
	}
}

func TestARefusalGivesTheSpecThatStillRuns(t *testing.T) {
	h, _ := newTestHandler(t, t.TempDir())
	send(t, h, protocol.PathEnsure, ensureBody)
	if got := send(t, h, protocol.PathEnsure, strings.Replace(ensureBody, "15432", "0", 1)).AcceptedSpec; got == nil || got.Listeners[0].Port != 15432 {
		t.Errorf("heldSpec = %+v", got)
	}
}

func TestStaleCallsAreRefused(t *testing.T) {
	dir := t.TempDir()
	h, _ := newTestHandler(t, dir)
	const restart = "restart"
	for i, step := range []struct {
		path           string
		term, sequence int
		want           protocol.Code
	}{
		{protocol.PathEnsure, 5, 10, ""},
		{protocol.PathEnsure, 5, 10, ""},
		{protocol.PathEnsure, 5, 9, protocol.CodeStale},
		{protocol.PathDelete, 4, 99, protocol.CodeStale},
		{protocol.PathDelete, 5, 12, ""},
		{protocol.PathEnsure, 5, 11, protocol.CodeStale},
		{protocol.PathEnsure, 6, 1, ""},
		{protocol.PathPing, 7, 0, ""},
		{protocol.PathEnsure, 6, 2, protocol.CodeStale},
		{path: restart},
		{protocol.PathPing, 6, 0, protocol.CodeStale},
		{protocol.PathEnsure, 7, 1, ""},
		{"/v2/ensure", 7, 2, protocol.CodeUnimplemented},
	} {
		if step.path == restart {
			h, _ = newTestHandler(t, dir)
			continue
		}
		body := strings.Replace(ensureBody, `"term": 5, "sequence": 10`, fmt.Sprintf(`"term": %d, "sequence": %d`, step.term, step.sequence), 1)
		if got := send(t, h, step.path, body); got.Code != step.want {
			t.Errorf("step %d, %+v: got %+v", i, step, got.Error)
		}
	}
}

func TestSequencesOfLongGoneBalancersAreForgotten(t *testing.T) {
	f, now := &fence{gates: map[string]*gate{}}, time.Now()
	f.gate("gone", now)
	f.gate("recent", now.Add(sequenceMemory))
	f.gate("new", now.Add(sequenceMemory+time.Second))
	if len(f.gates) != 2 || f.gates["gone"] != nil {
		t.Errorf("it remembers %v", f.gates)
	}
}

func FuzzEnsure(f *testing.F) {
	f.Add(ensureBody)
	f.Add("null")
	f.Add(strings.Replace(ensureBody, `"listeners"`, `"healthCheck": {"grpc": {"port": "pg"}}, "sourceRanges": ["::/0"], "listeners"`, 1))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, body string) {
		plane, files := &recorder{}, &statefile.Tracker{}
		h := newHandler(plane, &fence{file: filepath.Join(dir, "term"), files: files, term: 5, gates: map[string]*gate{}}, newTestAddresses(t, dir, plane)).routes()
		got := send(t, h, protocol.PathEnsure, body)
		if got.Code == protocol.CodeFailed || (plane.last != nil) != (got.Code == "") {
			t.Fatalf("got %+v; applied: %v", got.Error, plane.last != nil)
		}
		if plane.last != nil && (!filepath.IsLocal(plane.last.ID) || len(plane.last.Spec.Listeners) == 0) {
			t.Errorf("applied %+v", plane.last)
		}
	})
}
