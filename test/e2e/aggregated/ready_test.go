//go:build e2e

package aggregated

import (
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The server loads the host cluster's client CAs in the background. Until then it cannot authenticate that
// cluster's users or front proxy, so it must not be ready.
func TestAReadyServerAuthenticatesTheHostClustersUsers(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{Kube: framework.StartKubeAPIServer(t, framework.KubeOptions{})})
	for range 8 {
		server.Kill(t)
		server.Start(t)
		// Poll faster than WaitReady does, because the CAs take only tens of milliseconds to load.
		for deadline := time.Now().Add(framework.Timeout); ; time.Sleep(2 * time.Millisecond) {
			_, err := server.Direct.Raw(t.Context(), "/readyz")
			if err == nil {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("the server did not get ready: %v", err)
			}
		}
		if body, err := server.Direct.Raw(t.Context(), "/apis/peering.peer-apiserver.io/v1alpha1"); err != nil {
			t.Fatalf("the first request after /readyz passed got %v: %s", err, body)
		}
	}
	if strings.Contains(server.Log(), "Starting without waiting") {
		t.Error("the server did not notice that the CAs had loaded")
	}
}
