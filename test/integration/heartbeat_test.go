package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// The server has a fast path for plain heartbeats, which must behave like k8s.io/apiserver's generic handler.
// --shutdown-send-retry-after turns the fast path off, so the test compares a run with it to a run without.
func TestHeartbeatFastPathMatchesTheGenericHandler(t *testing.T) {
	t.Parallel()
	const valid = `{"spec": {"holder": "one"}}`
	cases := []struct {
		name, path, body string
		header           http.Header
		anonymous        bool
		code             int
	}{
		{name: "renewal", body: valid, code: 201},
		{name: "with a timeout", path: "a/lease?timeout=5s", body: valid, code: 201},
		{name: "YAML", body: "spec: {holder: one}", header: http.Header{"Content-Type": {"application/yaml"}, "Accept": {"application/yaml"}}, code: 201},
		{name: "metadata only", body: valid, header: http.Header{"Accept": {"application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}}, code: 201},
		{name: "unknown field", body: `{"spec": {"holder": "one", "colour": 1}}`, code: 201},
		{name: "dry run", path: "a/lease?dryRun=All", body: `{"spec": {"holder": "one", "takeOver": true}}`, code: 201},
		{name: "stranger", body: `{"spec": {"holder": "two"}}`, code: 409},
		{name: "no holder", body: `{}`, code: 422},
		{name: "empty", code: 400},
		{name: "malformed", body: `{"spec":`, code: 400},
		{name: "other kind", body: `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "PeerEndpoint"}`, code: 400},
		{name: "other name", body: `{"metadata": {"name": "b"}, "spec": {"holder": "one"}}`, code: 400},
		{name: "other namespace", body: `{"metadata": {"namespace": "b"}, "spec": {"holder": "one"}}`, code: 400},
		{name: "absent peer", path: "b/lease", body: valid, code: 404},
		{name: "longer path", path: "a/lease/more", body: valid, code: 404},
		{name: "unreadable type", body: valid, header: http.Header{"Content-Type": {"text/plain"}}, code: 415},
		{name: "unwritable type", body: valid, header: http.Header{"Accept": {"text/plain"}}, code: 406},
		{name: "anonymous", body: valid, anonymous: true, code: 403},
		{name: "as someone with no rights", body: valid, header: http.Header{"Impersonate-User": {"nobody"}}, code: 403},
	}
	type outcome struct {
		Code   int
		Header http.Header
		Body   string
		Audit  auditv1.Event
	}
	dir := t.TempDir()
	policy := filepath.Join(dir, "policy.json")
	must(t, os.WriteFile(policy, []byte(`{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "RequestResponse", "verbs": ["create"]}]}`), 0o600))
	var log string
	library := false
	s := newServer(t, func(o *options.Options) {
		log = filepath.Join(dir, fmt.Sprint("audit-", library))
		o.API.Audit.PolicyFile, o.API.Audit.LogOptions.Path = policy, log
		o.Generic.ShutdownSendRetryAfter = library
	}).newNamespace(t)
	s.addPeer("a", leased(3600))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "one"}))

	sendAll := func() map[string]outcome {
		outcomes := map[string]outcome{}
		for _, c := range cases {
			config, path := s.server.config, c.path
			if c.anonymous {
				config = rest.AnonymousClientConfig(config)
			}
			if path == "" {
				path = "a/lease"
			}
			// fieldManager has no effect on a lease, but a request with options always goes to the generic
			// handler.
			if library {
				path += map[bool]string{false: "?", true: "&"}[strings.Contains(path, "?")] + "fieldManager=test"
			}
			url := config.Host + "/apis/" + v1alpha1.SchemeGroupVersion.String() + "/namespaces/" + s.name + "/peerendpoints/" + path
			request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(c.body))
			must(t, err)
			request.Header = http.Header{"Content-Type": {"application/json"}, "Audit-Id": {c.name}}
			maps.Copy(request.Header, c.header)
			client, err := rest.HTTPClientFor(config)
			must(t, err)
			response, err := client.Do(request)
			must(t, err)
			body, err := io.ReadAll(response.Body)
			must(t, err)
			must(t, response.Body.Close())
			if response.StatusCode != c.code {
				t.Errorf("%s: got %d, want %d: %s", c.name, response.StatusCode, c.code, body)
			}
			response.Header.Del("Date")
			outcomes[c.name] = outcome{Code: response.StatusCode, Header: response.Header, Body: string(body), Audit: auditEvent(t, log, c.name)}
		}
		return outcomes
	}
	got := sendAll()
	library = true
	s.server.restart(t)
	if diff := cmp.Diff(sendAll(), got, cmpopts.IgnoreFields(auditv1.Event{}, "RequestURI", "RequestReceivedTimestamp", "StageTimestamp"),
		cmpopts.IgnoreMapEntries(func(key, _ string) bool { return strings.HasPrefix(key, "apiserver.latency.k8s.io/") })); diff != "" {
		t.Errorf("-library +ours:\n%s", diff)
	}
}

func auditEvent(t *testing.T, log, id string) (event auditv1.Event) {
	t.Helper()
	eventually(t, func() error {
		data, err := os.ReadFile(log)
		for line := range bytes.Lines(data) {
			event = auditv1.Event{}
			if json.Unmarshal(line, &event) == nil && string(event.AuditID) == id && event.Stage == auditv1.StageResponseComplete {
				return nil
			}
		}
		return fmt.Errorf("no audit event for %q (error: %w)", id, err)
	})
	return event
}
