//go:build e2e

package aggregated

import (
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAggregated(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"1.34", "1.30"} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Version: version})
			server := framework.StartServer(t, framework.ServerOptions{
				Kube:           kube,
				ProviderConfig: "default: proxy\nproviders: [{name: proxy, proxy: {bindAddress: 127.0.0.1}}]",
			})
			kube.StartControllerManager(t)
			for _, namespace := range []string{"tour", "typed", "rbac", "doomed", "story"} {
				kube.CreateNamespace(t, namespace)
			}
			// This runs first, because it waits until the host cluster has fetched our OpenAPI document, and
			// the other subtests do not.
			t.Run("openapi v2", func(t *testing.T) { testOpenAPIV2(t, kube.Client) })
			t.Run("namespace deletion", func(t *testing.T) { testNamespaceDeletion(t, kube) })
			t.Run("kubectl", func(t *testing.T) { tourKubectl(t, framework.NewClient(t, kube.Config), "tour") })
			t.Run("typed client", func(t *testing.T) { testTypedClient(t, kube.Client, "typed") })
			t.Run("events", func(t *testing.T) { testEvents(t, server, kube.Client) })
			t.Run("rbac", func(t *testing.T) { testRBAC(t, kube, server) })
			t.Run("garbage collection", func(t *testing.T) { testGarbageCollection(t, kube) })
			t.Run("verified CA", func(t *testing.T) { testWrongCA(t, kube, server) })
		})
	}
}

func testRBAC(t *testing.T, kube *framework.KubeAPIServer, server *framework.Server) {
	backend := framework.StartBackend(t, "web-1", framework.Loopback)
	kube.Apply(t, peerManifest(backend)+`---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules: [{apiGroups: [peering.peer-apiserver.io], resources: [peerendpoints], verbs: [list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {kind: Role, name: reader}
subjects: [{kind: User, name: alice}]
`, "--namespace=rbac")

	// Clients can reach the server's port directly, so it must authorize requests itself and not rely on the
	// host cluster.
	viaHost := kube.User(t, "alice")
	direct := rest.CopyConfig(viaHost.Config)
	direct.Host, direct.CAFile = server.URL(), server.Direct.Config.CAFile
	for way, alice := range map[string]*framework.Client{"through the host": viaHost, "directly": framework.NewClient(t, direct)} {
		peers := alice.Peering.PeerEndpoints("rbac")
		framework.Eventually(t, "alice to list peers "+way, func() error {
			_, err := peers.List(t.Context(), metav1.ListOptions{})
			return err
		})
		refusals := map[string]error{"delete": peers.Delete(t.Context(), backend.Name, metav1.DeleteOptions{})}
		_, refusals["renew"] = peers.CreateLease(t.Context(), backend.Name, &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "a"}}, metav1.CreateOptions{})
		_, refusals["list elsewhere"] = alice.Peering.PeerEndpoints("default").List(t.Context(), metav1.ListOptions{})
		_, refusals["list bindings"] = alice.Peering.LBBindings("rbac").List(t.Context(), metav1.ListOptions{})
		for action, err := range refusals {
			if !apierrors.IsForbidden(err) {
				t.Errorf("%s %s: got %v, want Forbidden", action, way, err)
			}
		}
	}
	if _, err := framework.NewClient(t, rest.AnonymousClientConfig(direct)).Peering.PeerEndpoints("rbac").List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("anonymous: got %v, want Forbidden", err)
	}
}

func testNamespaceDeletion(t *testing.T, kube *framework.KubeAPIServer) {
	ports := []int{framework.FreePort(), framework.FreePort()}
	manifest := peerManifest(framework.StartBackend(t, "web-1", framework.Loopback))
	kube.Apply(t, manifest+bindingManifest("one", ports[0])+bindingManifest("two", ports[1]), "--namespace=doomed")
	kube.Kubectl(t, "wait", "--for=condition=Ready", "lbb", "--all", "--namespace=doomed")
	wantMatch(t, kube.Kubectl(t, "get", "lbb", "--namespace=doomed"), `one .*\ntwo `)

	kube.Kubectl(t, "delete", "namespace", "doomed")
	for _, port := range ports {
		if framework.Dial(framework.HostPort(framework.Loopback, port)) == nil {
			t.Errorf("the balancer on port %d outlived its namespace", port)
		}
	}
	if left := kube.Kubectl(t, "get", "peering", "--namespace=doomed"); left != "" {
		t.Errorf("left in the namespace:\n%s", left)
	}
	_, err := kube.TryKubectl(t, manifest, "apply", "--namespace=doomed", "-f", "-")
	wantMatch(t, fmt.Sprint(err), `namespaces "doomed" not found|is being terminated`)
}

func testGarbageCollection(t *testing.T, kube *framework.KubeAPIServer) {
	peers := kube.Peering.PeerEndpoints("default")
	owner, err := kube.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("owner", "owned"), metav1.CreateOptions{})
	framework.Must(t, err)
	peer := framework.StartBackend(t, "owned", framework.Loopback).Peer("owned")
	peer.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(owner, v1alpha1.SchemeGroupVersion.WithKind("LBBinding"))}
	_, err = peers.Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)

	kube.Kubectl(t, "delete", "lbb", "owner", "--cascade=foreground")
	framework.Eventually(t, "the host to collect the peer", func() error {
		if _, err := peers.Get(t.Context(), peer.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return errors.Join(errors.New("it is not gone"), err)
		}
		return nil
	})
}

// testWrongCA shows that the host cluster verifies the server's certificate.
func testWrongCA(t *testing.T, kube *framework.KubeAPIServer, server *framework.Server) {
	other, err := os.ReadFile(server.PKI("admin-ca.crt"))
	framework.Must(t, err)
	kube.Kubectl(t, "patch", "apiservice", "v1alpha1."+v1alpha1.GroupName, "-p", fmt.Sprintf(`{"spec": {"caBundle": %q}}`, base64.StdEncoding.EncodeToString(other)))
	framework.Eventually(t, "the host to refuse the certificate", func() error {
		body, _ := kube.Raw(t.Context(), "/apis/"+v1alpha1.SchemeGroupVersion.String()+"/peerendpoints")
		return match(body, `unknown authority`)
	})
}
