package failover

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// startServer starts a server that responds with this status, and echoes the body.
func startServer(t *testing.T, status int) string {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

// startFrozen listens, and completes no TLS handshake.
func startFrozen(t *testing.T) (string, net.Listener) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return "https://" + listener.Addr().String(), listener
}

func newTransport(t *testing.T, servers ...string) *Transport {
	t.Helper()
	transport, err := New(&rest.Config{TLSClientConfig: rest.TLSClientConfig{Insecure: true}}, servers)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(transport.CloseIdleConnections)
	return transport
}

// inGivenOrder undoes the shuffle.
func inGivenOrder(transport *Transport) *Transport {
	for i := range transport.loaded.order {
		transport.loaded.order[i] = i
	}
	return transport
}

// post returns status 0 if there was no response.
func post(ctx context.Context, transport *Transport) (status int, body string) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "https://server.invalid/apis", strings.NewReader("body"))
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	data, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(data)
}

func TestClientsSpreadOverTheServersAndAgainWhenOneFails(t *testing.T) {
	const clients = 600
	first, second := map[string]int{}, map[string]int{}
	for range clients {
		transport := newTransport(t, "https://a.invalid", "https://b.invalid", "https://c.invalid")
		current := func() string { return transport.URLs()[transport.loaded.order[transport.Current()]].Host }
		if first[current()]++; current() == "a.invalid" {
			transport.noteResult(&http.Request{}, transport.Current(), nil)
		}
		second[current()]++
	}
	// Each bound is more than five standard deviations below the mean.
	if min(first["a.invalid"], first["b.invalid"], first["c.invalid"]) < 135 || min(second["b.invalid"], second["c.invalid"]) < 235 {
		t.Errorf("the clients started as %v, and without the first server were %v", first, second)
	}
}

func TestFailoverStopsAtTheServerThatWorks(t *testing.T) {
	broken := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	defer broken.Close()
	for status, moves := range map[int]bool{0: true, 503: true, 401: true, 200: false, 409: false, 429: false} {
		first := broken.URL
		if status != 0 {
			first = startServer(t, status)
		}
		transport := inGivenOrder(newTransport(t, first, startServer(t, http.StatusOK)))
		if got, _ := post(WithServer(t.Context(), 0), transport); got != status || (transport.Current() == 1) != moves {
			t.Errorf("want status %d: got %d, and the current server is %d", status, got, transport.Current())
		}
	}
}

func TestOneRequestGetsPastServersThatAreFrozenOrDown(t *testing.T) {
	frozen, _ := startFrozen(t)
	down, listener := startFrozen(t)
	working := startServer(t, http.StatusOK)
	_ = listener.Close()
	transport := inGivenOrder(newTransport(t, frozen, down, frozen, working))
	if status, body := post(t.Context(), transport); status != http.StatusOK || body != "body" || transport.Current() != 3 {
		t.Errorf("got %d %q, and the current server is %d", status, body, transport.Current())
	}
	if status, _ := post(t.Context(), newTransport(t, down, down)); status != 0 {
		t.Errorf("with every server down, got %d", status)
	}
}

func TestASlowWriteIsNotRepeatedElsewhere(t *testing.T) {
	var requests atomic.Int32
	slow := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		requests.Add(1)
		time.Sleep(3 * connectDelay)
	}))
	defer slow.Close()
	if status, _ := post(t.Context(), newTransport(t, slow.URL, slow.URL)); status != http.StatusOK || requests.Load() != 1 {
		t.Errorf("got %d after %d requests", status, requests.Load())
	}
}

func TestARequestThatGivesUpLeavesNoHandshakeBehind(t *testing.T) {
	frozen, listener := startFrozen(t)
	transport := newTransport(t, frozen)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go post(ctx, transport)
	conn, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	cancel()
	_ = conn.SetDeadline(time.Now().Add(HandshakeTimeout / 3))
	if _, err := io.Copy(io.Discard, conn); utilnet.IsTimeout(err) {
		t.Error("the connection stayed open")
	}
}

// This breaks if client-go wraps its transport in something that setHandshakeTimeout cannot see through.
func TestHandshakesMayTakeLongerThanClientGoAllows(t *testing.T) {
	transport := newTransport(t, "https://a.invalid").config().transport
	for {
		wrapper, ok := transport.(utilnet.RoundTripperWrapper)
		if !ok {
			break
		}
		transport = wrapper.WrappedRoundTripper()
	}
	if base, ok := transport.(*http.Transport); !ok || base.TLSHandshakeTimeout != HandshakeTimeout {
		t.Errorf("the transport is %+v", transport)
	}
}
