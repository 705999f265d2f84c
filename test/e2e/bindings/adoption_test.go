//go:build e2e

package bindings

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// Only the unreachable balancer host could say whether there is an existing balancer to adopt.
func TestABindingMadeWhileABalancerHostIsDownIsNotAdopted(t *testing.T) {
	t.Parallel()
	present, away := framework.NewBalancer(t, framework.NewHost(t)), framework.NewBalancer(t, framework.NewHost(t))
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(present, away)})
	present.Run(t, server, "--provider=proxy")
	await := func(name string, programmed metav1.ConditionStatus, message string) {
		t.Helper()
		framework.Eventually(t, name+" to be Programmed="+string(programmed), func() error {
			binding, err := server.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{})
			framework.Must(t, err)
			conditions := binding.Status.Conditions
			if degraded := meta.FindStatusCondition(conditions, v1alpha1.ConditionDegraded); degraded != nil && degraded.Reason == v1alpha1.ReasonAdopted {
				t.Fatalf("%s counts as adopted", name)
			}
			if got := meta.FindStatusCondition(conditions, v1alpha1.ConditionProgrammed); got == nil || got.Status != programmed || !strings.Contains(got.Message, message) {
				return fmt.Errorf("its conditions are %+v", conditions)
			}
			return nil
		})
	}
	for _, name := range []string{"empty", "web"} {
		createBinding(t, server, framework.NewBinding(name, name))
		await(name, metav1.ConditionFalse, away.URL())
	}

	// A binding with a Ready peer would replace any existing backends anyway, so it stops waiting for that
	// balancer host.
	createPeer(t, server, framework.StartBackend(t, "web", framework.NewAddress(t)).Peer("web"))
	await("web", metav1.ConditionTrue, "")

	away.Run(t, server, "--provider=proxy")
	await("empty", metav1.ConditionTrue, "")
}
