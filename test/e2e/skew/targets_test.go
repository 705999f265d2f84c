//go:build e2e

package skew

import (
	"errors"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestSkewTargetsBesideAReleasedLeader(t *testing.T) {
	t.Parallel()
	leader := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t), Path: released.program(t, "peer-apiserver")})
	_, err := leader.Peering.PeerEndpoints("default").Create(t.Context(), framework.StartBackend(t, "web-1", framework.NewAddress(t)).Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = leader.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the binding's backend", func() error { return leader.HasReadyBackends(t.Context(), "default", "web", 1) })
	follower := framework.StartServer(t, framework.ServerOptions{Join: leader})

	const path = "/apis/peering.peer-apiserver.io/v1alpha1/namespaces/default/lbbindings/web/targets"
	framework.Eventually(t, "the upgraded replica's targets", func() error {
		body, err := follower.Raw(t.Context(), path)
		return errors.Join(err, framework.HasText(body, `"__meta_peer_name": "web-1"`))
	})
	// An error makes Prometheus keep the targets that it has.
	if body, err := leader.Raw(t.Context(), path); !apierrors.IsNotFound(err) {
		t.Errorf("the released replica gave %q and the error %v, want NotFound", body, err)
	}
}
