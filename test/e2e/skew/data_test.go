//go:build e2e

package skew

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startReleasedServer starts the release with the haproxy provider in the server's own process, so that the
// upgrade also covers that provider's state directory.
func startReleasedServer(t *testing.T) (*framework.Server, framework.HAProxy) {
	t.Helper()
	haproxy := framework.HAProxyIn(t, framework.TempDir(t))
	return framework.StartServer(t, framework.ServerOptions{
		Path:           released.program(t, "peer-apiserver"),
		ProviderConfig: fmt.Sprintf("providers: [{name: local, haproxy: {stateDir: %q}}]", haproxy),
	}), haproxy
}

// stored is what must come through an upgrade unchanged.
type stored struct {
	Peers    []v1alpha1.PeerEndpoint
	Bindings []v1alpha1.LBBinding
}

func readStored(t *testing.T, server *framework.Server) stored {
	t.Helper()
	peers, err := server.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	bindings, err := server.Peering.LBBindings(namespace).List(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	for i := range bindings.Items {
		// A new leader may add to the status, so compare only the fields that identify the balancer.
		binding := &bindings.Items[i]
		binding.ResourceVersion, binding.ManagedFields = "", nil
		binding.Status = v1alpha1.LBBindingStatus{LoadBalancerID: binding.Status.LoadBalancerID, AppliedSpec: binding.Status.AppliedSpec}
	}
	return stored{peers.Items, bindings.Items}
}

func expectStored(t *testing.T, server *framework.Server, want stored) {
	t.Helper()
	if diff := cmp.Diff(want, readStored(t, server)); diff != "" {
		t.Errorf("the stored objects changed:\n%s", diff)
	}
}

// The agents and the admin keep using the certificates that the release issued.
func TestSkewDataDirectory(t *testing.T) {
	t.Parallel()
	server, haproxy := startReleasedServer(t)
	site := startSite(t, server)
	session, master := framework.OpenSession(t, site.address), haproxy.Master()
	site.operate(t, server)

	for _, v := range []version{current, released} {
		before := readStored(t, server)
		v.restartServer(t, server)
		expectStored(t, server, before)
		site.operate(t, server)
		session.Expect(t, session.Backend)
	}
	if now := haproxy.Master(); now != master {
		t.Errorf("HAProxy was started anew: its master went from %d to %d", master, now)
	}
	site.finish(t, server)
}

func TestSkewBackup(t *testing.T) {
	t.Parallel()
	server, _ := startReleasedServer(t)
	site := startSite(t, server)
	site.operate(t, server)
	before := readStored(t, server)
	backup, emptyDir := filepath.Join(framework.TempDir(t), "backup.tgz"), framework.TempDir(t)
	_, err := framework.Run(framework.Command{Path: server.Path, Args: []string{"backup", "--data-dir=" + server.DataDir, backup}}, "")
	framework.Must(t, err)
	server.Stop(t)

	_, err = framework.Run(framework.Command{Path: current.program(t, "peer-apiserver"), Args: []string{"restore", "--data-dir=" + emptyDir, backup}}, "")
	framework.Must(t, err)
	server.DataDir = emptyDir
	server.SetFlags("--data-dir=" + emptyDir)
	current.restartServer(t, server)
	expectStored(t, server, before)
	site.operate(t, server)
	site.finish(t, server)
}
