//go:build e2e

package skew

import (
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// Two standalone replicas are upgraded with no file copied, and rolled back with Events in etcd.
func TestSkewViewersAndEvents(t *testing.T) {
	t.Parallel()
	options := framework.ServerOptions{Path: released.program(t, "peer-apiserver"), Etcd: framework.StartEtcd(t)}
	a := framework.StartServer(t, options)
	options.Join = a
	b := framework.StartServer(t, options)

	// Both viewers are issued by today's program from data directories that only the release has run in.
	a.Path, b.Path = current.program(t, "peer-apiserver"), current.program(t, "peer-apiserver")
	kubeconfigs := []string{a.Issue(t, "viewer", "alice"), b.Issue(t, "viewer", "bob")}
	viewersAt := func(replica *framework.Server) (viewers []*framework.Client) {
		for _, kubeconfig := range kubeconfigs {
			config := framework.LoadConfig(t, kubeconfig)
			config.Host = replica.URL()
			viewers = append(viewers, framework.NewClient(t, config))
		}
		return viewers
	}
	wantRefused := func(replica *framework.Server) {
		t.Helper()
		for _, viewer := range viewersAt(replica) {
			if _, err := viewer.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) && !apierrors.IsUnauthorized(err) {
				t.Errorf("the released %s answered a viewer with %v", replica.Name, err)
			}
		}
	}
	// A peer turns Drained only under a leader that watches it.
	drain := func(name string) {
		t.Helper()
		peer := framework.StartBackend(t, name, framework.Loopback).Peer("web")
		peer.Spec.Drain = true
		_, err := a.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
		framework.Must(t, err)
		a.Kubectl(t, "wait", "--for=condition=Drained", "peerendpoint/"+name, "--timeout=90s")
	}

	current.restartServer(t, a)
	wantRefused(b)
	current.restartServer(t, b)
	drain("upgraded")
	for _, viewer := range append(viewersAt(a), viewersAt(b)...) {
		viewer.AwaitEvent(t, "PeerEndpoint", namespace, "upgraded", v1alpha1.ReasonDrained)
	}

	// A viewer CA of the operator's own is never renewed, so the alert on expiry must see it.
	if expiry := a.Metric(t, "peer_apiserver_certificate_expiry_timestamp_seconds", `certificate="viewer-ca"`); expiry <= 0 {
		t.Errorf("the viewer CA expires at %v", expiry)
	}

	released.restartServer(t, a)
	released.restartServer(t, b)
	wantRefused(a)
	drain("rolled-back")
	current.restartServer(t, b)
	viewersAt(b)[0].AwaitEvent(t, "PeerEndpoint", namespace, "upgraded", v1alpha1.ReasonDrained)
}
