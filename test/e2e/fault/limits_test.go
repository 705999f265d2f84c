//go:build e2e

package fault

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const peersPath = "/apis/peering.peer-apiserver.io/v1alpha1/namespaces/default/peerendpoints"

// sender makes requests with no retry, and returns the status code and the start of the body.
func sender(t *testing.T, server *framework.Server) func(ctx context.Context, method, path, contentType string, body io.Reader) (int, string) {
	client, err := rest.HTTPClientFor(server.Config)
	framework.Must(t, err)
	return func(ctx context.Context, method, path, contentType string, body io.Reader) (int, string) {
		req, err := http.NewRequestWithContext(ctx, method, server.URL()+path, body)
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

// peakMemory returns the most that a process has had resident, in MiB.
func peakMemory(t *testing.T, process *framework.Process) (mebibytes int) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
	framework.Must(t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(peak, &mebibytes)
	framework.Must(t, err)
	return mebibytes >> 10
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = ' '
	}
	return len(p), nil
}

func TestFaultAbsurdRequestsAreRefused(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), paddedPeer("a", 1000), metav1.CreateOptions{})
	framework.Must(t, err)
	send, before := sender(t, server), peakMemory(t, server.Process)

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
	}{
		"a gigabyte":                {http.MethodPost, "", json, io.LimitReader(spaces{}, 1<<30)},
		"a gigabyte of heartbeat":   {http.MethodPost, "/a/lease", json, io.LimitReader(spaces{}, 1<<30)},
		"nested JSON":               {http.MethodPost, "", json, text(head, nested, "}")},
		"nested YAML":               {http.MethodPost, "", yaml, text("spec: ", nested)},
		"a nested merge patch":      {http.MethodPatch, "/a", "application/merge-patch+json", text(`{"spec": `, nested, "}")},
		"a nested apply":            {http.MethodPatch, "/a?fieldManager=a", "application/apply-patch+yaml", text(head, nested, "}")},
		"YAML aliases that explode": {http.MethodPost, "", yaml, text(aliases)},
		"a patch that doubles":      {http.MethodPatch, "/a", "application/json-patch+json", text("[", strings.TrimSuffix(copies, ","), "]")},
		"a long list of addresses":  {http.MethodPost, "", json, text(head, `{"addresses": [`, strings.Repeat(`"x",`, 400_000), `"x"]}}`)},
		"a long list of ports":      {http.MethodPost, "", json, text(manyPorts)},
	} {
		// Unbounded, any of these would take minutes or all the memory there is.
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		start := time.Now()
		code, body := send(ctx, request.method, peersPath+request.path, request.contentType, request.body)
		cancel()
		if code < 400 || code > 499 {
			t.Errorf("%s: got %d %s", name, code, body)
		}
		t.Logf("%s: %d in %v, with a peak of %d MiB", name, code, time.Since(start).Round(time.Millisecond), peakMemory(t, server.Process))
	}
	// One of these costs over 50 MiB to decode.
	var clients sync.WaitGroup
	for range 100 {
		clients.Go(func() {
			if code, body := send(t.Context(), http.MethodPost, peersPath, json, strings.NewReader(manyPorts)); code != http.StatusUnprocessableEntity && code != http.StatusTooManyRequests {
				t.Errorf("many at once: got %d %s", code, body)
			}
		})
	}
	clients.Wait()
	t.Logf("many at once: a peak of %d MiB", peakMemory(t, server.Process))
	if after := peakMemory(t, server.Process); after > before+600 {
		t.Errorf("peak memory rose from %d to %d MiB", before, after)
	}
	server.WaitReady(t)
}

// This one is not parallel: it takes all the CPU there is.
func TestFaultFloodDoesNotStarveHeartbeats(t *testing.T) {
	server := framework.StartServer(t, framework.ServerOptions{})
	for i := range 3 {
		backend := framework.StartBackend(t, fmt.Sprint("web-", i), framework.Loopback)
		backend.StartAgent(t, "web", []*framework.Server{server}, fmt.Sprint("--lease-duration=", leaseDuration), "--probe=none")
	}
	const fillers = 200
	for i := range fillers {
		_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), paddedPeer(fmt.Sprint("filler-", i), 500), metav1.CreateOptions{})
		framework.Must(t, err)
	}
	const renewals = "peer_apiserver_lease_renewals_total"
	framework.Eventually(t, "the agents and the replica to be Ready", func() error {
		if ready := server.Metric(t, "peer_apiserver_peers", `state="Ready"`); ready != fillers+4 {
			return fmt.Errorf("%v peers are", ready)
		}
		return nil
	})
	renewed := server.Metric(t, renewals, `result="renewed"`)

	// More clients than the server admits at once, of each kind.
	ctx, cancel := context.WithTimeout(t.Context(), 2*leaseDuration)
	defer cancel()
	send := sender(t, server)
	var clients sync.WaitGroup
	var mu sync.Mutex
	codes := map[int]int{}
	for i := range 900 {
		clients.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				var code int
				if i%3 == 0 {
					patch := fmt.Sprintf(`{"metadata": {"labels": {"n": "%d-%d"}}}`, i, n)
					code, _ = send(ctx, http.MethodPatch, fmt.Sprint(peersPath, "/filler-", i%fillers), "application/merge-patch+json", strings.NewReader(patch))
				} else {
					code, _ = send(ctx, http.MethodGet, peersPath, "", nil)
				}
				mu.Lock()
				codes[code]++
				mu.Unlock()
			}
		})
	}
	clients.Wait()
	renewed = server.Metric(t, renewals, `result="renewed"`) - renewed
	t.Logf("answers by status: %v; %v renewals; peak memory %d MiB", codes, renewed, peakMemory(t, server.Process))

	// Each request that is admitted takes a megabyte or two.
	if peak := peakMemory(t, server.Process); peak > 1500 {
		t.Errorf("the server took %d MiB", peak)
	}
	if codes[http.StatusOK] == 0 || codes[http.StatusTooManyRequests] == 0 {
		t.Errorf("want some requests served and some refused, got %v", codes)
	}
	// A lapse counts too, although the server forgives one that it may have caused.
	if lapsed := server.Metric(t, renewals, `result="ended"`) + server.Metric(t, "peer_apiserver_lease_expiries_total"); lapsed > 0 || renewed < 3 {
		t.Errorf("%v leases lapsed, and %v were renewed", lapsed, renewed)
	}
}
