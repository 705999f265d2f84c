//go:build e2e

package skew

import (
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestSkewPluginDoesWithoutTheViewOfAReleasedLeader(t *testing.T) {
	t.Parallel()
	leader := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t), Path: released.program(t, "peer-apiserver")})
	_, err := leader.Peering.PeerEndpoints("default").Create(t.Context(), framework.StartBackend(t, "web-1", framework.NewAddress(t)).Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = leader.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the binding's backend", func() error { return leader.HasReadyBackends(t.Context(), "default", "web", 1) })
	follower := framework.StartServer(t, framework.ServerOptions{Join: leader})

	for _, via := range []*framework.Server{leader, follower} {
		if _, err := via.Peering.LBBindings("default").GetBackends(t.Context(), "web", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("%s: got %v, want NotFound", via.Name, err)
		}
		want, err := framework.Run(framework.Command{Path: released.program(t, "kubectl-peering"), Args: []string{"status", "--kubeconfig=" + via.Kubeconfig}}, "")
		framework.Must(t, err)
		// The replicas come after all that the release printed.
		if got, _, _ := strings.Cut(via.Kubectl(t, "peering", "status"), "\nReplicas\n"); got != want {
			t.Errorf("%s: status printed\n%s\nand the release\n%s", via.Name, got, want)
		}
		if _, err := via.TryKubectl(t, "", "peering", "drain", "web-1"); err == nil || !strings.Contains(err.Error(), "web-1 is the last ready backend") {
			t.Errorf("%s: draining the last backend gave error %v", via.Name, err)
		}
	}
}
