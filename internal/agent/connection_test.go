//go:build linux

package agent

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
)

// startServer starts a server that responds with this status, and echoes the path and the
// credentials.
func startServer(t *testing.T, status int) *httptest.Server {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, r.URL.Path+" "+r.Header.Get("Authorization"))
	}))
	t.Cleanup(server.Close)
	return server
}

func connect(t *testing.T, kubeconfig string, servers ...string) *connection {
	t.Helper()
	c, err := newConnection(kubeconfig, "", servers)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// get returns status 0 if there was no response.
func get(t *testing.T, c *connection) (status int, body string) {
	server := c.URLs()[0]
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+server.Host+"/apis", nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := c.RoundTrip(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	data, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(data)
}

func TestKubeconfigIsReadAgainAfterAFailure(t *testing.T) {
	kubeconfig := writeFile(t, "", kubeconfigText(startServer(t, http.StatusUnauthorized).URL, "old"))
	c := connect(t, kubeconfig)

	writeFile(t, kubeconfig, "half written: [")
	for range 2 {
		if _, body := get(t, c); body != "/apis Bearer old" {
			t.Errorf("with a broken file, the server saw %q", body)
		}
	}
	writeFile(t, kubeconfig, kubeconfigText(startServer(t, http.StatusOK).URL+"/prefix", "new"))
	get(t, c)
	if _, body := get(t, c); body != "/prefix/apis Bearer new" {
		t.Errorf("with a new file, the server saw %q", body)
	}
}

func TestAddressIsTheOneThatRoutesToTheServer(t *testing.T) {
	c := connect(t, writeFile(t, "", kubeconfigText(startServer(t, http.StatusOK).URL, "a")))
	if got, _, err := c.sourceAddress(t.Context()); got.String() != "127.0.0.1" {
		t.Errorf("got %q, %v", got, err)
	}
}
