//go:build e2e

package fault

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const peersPath = "/apis/peering.peer-apiserver.io/v1alpha1/namespaces/default/peerendpoints"

// sender makes requests with no retry, and returns the status code and the start of the body.
func sender(t *testing.T, config *rest.Config) func(ctx context.Context, method, path, contentType string, body io.Reader) (int, string) {
	client, err := rest.HTTPClientFor(config)
	framework.Must(t, err)
	return func(ctx context.Context, method, path, contentType string, body io.Reader) (int, string) {
		req, err := http.NewRequestWithContext(ctx, method, config.Host+path, body)
		if err != nil {
			return 0, err.Error()
		}
		req.Header.Set("Content-Type", contentType)
		response, err := client.Do(req)
		if err != nil {
			return 0, err.Error()
		}
		defer func() { _ = response.Body.Close() }()
		start, _ := io.ReadAll(io.LimitReader(response.Body, 300))
		_, _ = io.Copy(io.Discard, response.Body)
		return response.StatusCode, string(start)
	}
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = ' '
	}
	return len(p), nil
}

func TestFaultOversizedRequestsAreRefused(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), paddedPeer("a", 1000), metav1.CreateOptions{})
	framework.Must(t, err)
	send, before := sender(t, server.Config), server.PeakMiB(t)

	const json, yaml, head = "application/json", "application/yaml", `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "PeerEndpoint", "metadata": {"name": "a"}, "spec": `
	text := func(parts ...string) io.Reader { return strings.NewReader(strings.Join(parts, "")) }
	nested := strings.Repeat("[", 500_000) + strings.Repeat("]", 500_000)
	aliases := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		aliases += fmt.Sprintf("a%d: &a%[1]d [%s*a%[3]d]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8), i)
	}
	manyPorts := head + `{"ports": [` + strings.Repeat(`{},`, 600_000) + `{}]}}`
	var copies string
	for i := range 40 {
		copies += fmt.Sprintf(`{"op": "copy", "from": "/metadata", "path": "/metadata/x%d"},`, i)
	}
	for name, request := range map[string]struct {
		method, path, contentType string
		body                      io.Reader
		code                      int
		says                      string
	}{
		"a gigabyte":                {http.MethodPost, "", json, io.LimitReader(spaces{}, 1<<30), 413, "2097152"},
		"3 MiB of known length":     {http.MethodPost, "", json, text(strings.Repeat(" ", 3<<20)), 413, "at most 2097152 bytes"},
		"a gigabyte of heartbeat":   {http.MethodPost, "/a/lease", json, io.LimitReader(spaces{}, 1<<30), 413, "at most 16384 bytes"},
		"17 KiB of heartbeat":       {http.MethodPost, "/a/lease", json, text(strings.Repeat(" ", 17<<10)), 413, "at most 16384 bytes"},
		"nested JSON":               {http.MethodPost, "", json, text(head, nested, "}"), 400, "max depth"},
		"nested YAML":               {http.MethodPost, "", yaml, text("spec: ", nested), 400, "max depth"},
		"a nested merge patch":      {http.MethodPatch, "/a", "application/merge-patch+json", text(`{"spec": `, nested, "}"), 400, "invalid JSON patch"},
		"a nested apply":            {http.MethodPatch, "/a?fieldManager=a", "application/apply-patch+yaml", text(head, nested, "}"), 400, "max depth"},
		"YAML aliases that explode": {http.MethodPost, "", yaml, text(aliases), 400, "excessive aliasing"},
		"a patch that doubles":      {http.MethodPatch, "/a", "application/json-patch+json", text("[", strings.TrimSuffix(copies, ","), "]"), 422, "Invalid"},
		"a long list of addresses":  {http.MethodPost, "", json, text(head, `{"addresses": [`, strings.Repeat(`"x",`, 400_000), `"x"]}}`), 422, "spec.addresses: Too many"},
		"a long list of ports":      {http.MethodPost, "", json, text(manyPorts), 422, "spec.ports: Too many"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
		start := server.CPUTime(t)
		code, body := send(ctx, request.method, peersPath+request.path, request.contentType, request.body)
		cancel()
		if code != request.code || !strings.Contains(body, request.says) {
			t.Errorf("%s: got %d %s, want %d and %q", name, code, body, request.code, request.says)
		}
		// Unbounded, any of these would take minutes or all the memory there is.
		used := server.CPUTime(t) - start
		if used > 5*time.Second {
			t.Errorf("%s: the refusal took %v of CPU time", name, used)
		}
		t.Logf("%s: %d for %v of CPU time, with a peak of %d MiB", name, code, used.Round(time.Millisecond), server.PeakMiB(t))
	}
	// Decoding one manyPorts request takes over 50 MiB.
	var clients sync.WaitGroup
	var refused atomic.Int32
	for range 100 {
		clients.Go(func() {
			code, body := send(t.Context(), http.MethodPost, peersPath, json, strings.NewReader(manyPorts))
			if code == http.StatusTooManyRequests && strings.Contains(body, "too many large requests") {
				refused.Add(1)
			} else if code != http.StatusUnprocessableEntity {
				t.Errorf("many at once: got %d %s", code, body)
			}
		})
	}
	clients.Wait()
	if refused.Load() == 0 {
		t.Error("many at once: all were admitted")
	}
	t.Logf("many at once: a peak of %d MiB", server.PeakMiB(t))
	if after := server.PeakMiB(t); after > before+600 {
		t.Errorf("peak memory rose from %d to %d MiB", before, after)
	}
	server.WaitReady(t)
}
