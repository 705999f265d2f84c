//go:build e2e

package controlplane

import (
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// sharing is a server with several providers. It looks for orphaned balancers every second.
type sharing struct {
	*testing.T
	server *framework.Server
}

func startSharing(t *testing.T, options framework.ServerOptions) sharing {
	options.Flags = []string{"--resync-period=1s"}
	return sharing{t, framework.StartServer(t, options)}
}

func (s sharing) bind(name, provider string, policy v1alpha1.DeletionPolicy) {
	s.Helper()
	binding := framework.NewBinding(name, "web")
	binding.Spec.Provider, binding.Spec.DeletionPolicy = provider, policy
	_, err := s.server.Peering.LBBindings("default").Create(s.Context(), binding, metav1.CreateOptions{})
	framework.Must(s, err)
	framework.Eventually(s, name+" to be programmed", func() error { return s.server.HasReadyBackends(s.Context(), "default", name, 0) })
}

func (s sharing) unbind(name string) {
	s.Helper()
	bindings := s.server.Peering.LBBindings("default")
	framework.Must(s, bindings.Delete(s.Context(), name, metav1.DeleteOptions{}))
	framework.Eventually(s, name+" to go", func() error {
		if binding, err := bindings.Get(s.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("it has the conditions %+v", binding.Status.Conditions)
		}
		return nil
	})
}

// expectOrphans waits until the provider's balancers have been listed again and the orphan metric equals want.
func (s sharing) expectOrphans(provider string, want float64) {
	s.Helper()
	label := fmt.Sprintf("provider=%q", provider)
	lists := func() float64 {
		return s.server.Metric(s, "peer_apiserver_provider_call_duration_seconds_count", label, `call="list"`)
	}
	// Wait for several list calls, because looking for another provider's orphans also lists this provider's
	// balancers.
	enough := lists() + 4
	framework.Eventually(s, "the orphans of "+provider, func() error {
		if lists() < enough {
			return fmt.Errorf("%s has not looked again", provider)
		}
		if got := s.server.Metric(s, "peer_apiserver_orphaned_balancers", label); got != want {
			return fmt.Errorf("got %v, want %v", got, want)
		}
		return nil
	})
}

func TestTwoProvidersShareABalancerHost(t *testing.T) {
	t.Parallel()
	shared, other := framework.NewBalancer(t, nil), framework.NewBalancer(t, nil)
	alias := strings.Replace(shared.URL(), framework.Loopback, "localhost", 1)
	s := startSharing(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(`providers:
- {name: first, remote: {urls: [%q]}}
- {name: second, remote: {urls: [%q]}}
- {name: both-names, remote: {urls: [%[1]q, %[2]q]}}
- {name: elsewhere, remote: {urls: [%[3]q]}}
`, shared.URL(), alias, other.URL())})
	shared.RunWith(t, s.server.Issue(t, "balancer", "shared", "--address=localhost,"+framework.Loopback), "--provider=proxy")
	other.Run(t, s.server, "--provider=proxy")

	t.Run("a balancer moves between them and is deleted", func(t *testing.T) {
		s := sharing{t, s.server}
		s.bind("moved", "both-names", v1alpha1.DeletionPolicyRetain)
		s.unbind("moved")
		s.bind("moved", "first", v1alpha1.DeletionPolicyDelete)
		s.unbind("moved")
	})
	t.Run("neither takes the other's balancers for orphans", func(t *testing.T) {
		s := sharing{t, s.server}
		s.bind("a", "first", v1alpha1.DeletionPolicyRetain)
		s.bind("b", "second", v1alpha1.DeletionPolicyDelete)
		s.bind("c", "both-names", v1alpha1.DeletionPolicyDelete)
		s.expectOrphans("first", 0)
		s.expectOrphans("second", 0)
		s.unbind("c")

		// The retained balancer is still an orphan if a binding with the same name uses another balancer host.
		s.unbind("a")
		s.bind("a", "elsewhere", v1alpha1.DeletionPolicyDelete)
		s.expectOrphans("first", 1)
	})
}

func TestTwoServiceProvidersShareTheHostCluster(t *testing.T) {
	t.Parallel()
	s := startSharing(t, framework.ServerOptions{
		Kube:           framework.StartKubeAPIServer(t, framework.KubeOptions{}),
		ProviderConfig: "providers: [{name: first, service: {}}, {name: second, service: {clusterDomain: example.com}}]",
	})
	s.bind("a", "first", v1alpha1.DeletionPolicyRetain)
	s.expectOrphans("second", 0)
	s.unbind("a")
	s.expectOrphans("first", 1)
}
