//go:build e2e

package bindings

import (
	"fmt"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAllowListWithEveryNamespaceCommentedOut(t *testing.T) {
	t.Parallel()
	balancer := framework.NewBalancer(t, nil)
	config := fmt.Sprintf(`apiVersion: config.peer-apiserver.io/v1alpha1
kind: ProviderConfiguration
providers:
- name: edge
  remote: {urls: [%q]}
  allow:
    namespaces:
    - default
`, balancer.URL())
	server := framework.StartServer(t, framework.ServerOptions{
		Kube:  framework.StartKubeAPIServer(t, framework.KubeOptions{}),
		Flags: []string{"--provider-config=" + framework.WriteFile(t, "providers.yaml", config)},
	})
	balancer.Run(t, server)
	createPeer(t, server, framework.StartBackend(t, "first", framework.NewAddress(t)).Peer("web"))
	existing := createBinding(t, server, framework.NewBinding("existing", "web"))
	binding := framework.NewBinding("retained", "web")
	binding.Spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain
	retained := createBinding(t, server, binding)
	server.Kubectl(t, "wait", "--for=condition=Ready", "lbbindings", "--all")
	server.Kubectl(t, "delete", "lbbinding", "retained")
	loads := []*framework.Load{framework.StartHTTPLoad(t, 10, "http://"+existing), framework.StartHTTPLoad(t, 10, "http://"+retained)}

	server.SetFlags("--provider-config=" + framework.WriteFile(t, "providers.yaml", strings.Replace(config, "- default", "# - default", 1)))
	server.Restart(t)
	server.WaitReady(t)
	server.Register(t)
	for _, part := range []string{"providers[0].allow.namespaces", "allows nothing", "allow everything"} {
		if !strings.Contains(server.Log(), part) {
			t.Errorf("the log does not say %q", part)
		}
	}

	binding.Spec.DeletionPolicy = v1alpha1.DeletionPolicyDelete
	createAndDelete := func() {
		createBinding(t, server, binding)
		server.Kubectl(t, "wait", `--for=jsonpath={.status.conditions[?(@.type=="Accepted")].reason}=NotAllowed`, "lbbinding/retained")
		server.Kubectl(t, "delete", "lbbinding", "retained")
	}
	createAndDelete()

	createPeer(t, server, framework.StartBackend(t, "second", framework.NewAddress(t)).Peer("web"))
	framework.Eventually(t, "the existing balancer to follow its peers", func() error {
		return server.HasReadyBackends(t.Context(), namespace, "existing", 2)
	})

	// This deletion makes no provider call, so it finishes even while the balancer host is down.
	balancer.Stop(t)
	createAndDelete()
	if calls := server.Metric(t, "peer_apiserver_provider_calls_total", `call="delete"`); calls != 0 {
		t.Errorf("the provider got %v calls to delete", calls)
	}
	for _, load := range loads {
		load.StopClean(t)
	}
}
