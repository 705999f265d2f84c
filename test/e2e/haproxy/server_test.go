//go:build e2e

package haproxy

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// server is a standalone peer-apiserver whose bindings select all of its peers.
type server struct {
	*framework.Server
	peers    peering.PeerEndpointInterface
	bindings peering.LBBindingInterface
}

func startServer(t testing.TB, providerEntry string) *server {
	t.Helper()
	s := framework.StartServer(t, framework.ServerOptions{ProviderConfig: "default: edge\nproviders:\n- {name: edge, " + providerEntry + "}\n"})
	return &server{Server: s, peers: s.Peering.PeerEndpoints("default"), bindings: s.Peering.LBBindings("default")}
}

// startWithHAProxy starts a server that runs HAProxy itself.
func startWithHAProxy(t testing.TB) (*server, instance) {
	t.Helper()
	h := newInstance(t, framework.TempDir(t))
	return startServer(t, fmt.Sprintf("haproxy: {stateDir: %q, binary: %q}", h, framework.Tool(t, "haproxy", ""))), h
}

// startWithEdges starts a server, and then its balancer hosts with certificates that it has issued.
func startWithEdges(t testing.TB, edges ...*edge) *server {
	t.Helper()
	var urls []string
	for _, e := range edges {
		urls = append(urls, fmt.Sprintf("%q", e.url()))
	}
	s := startServer(t, "remote: {urls: ["+strings.Join(urls, ", ")+"]}")
	for i, e := range edges {
		e.start(t, s.Issue(t, "balancer", fmt.Sprint("lb", i), "--address="+e.address))
	}
	return s
}

// addPeer starts a backend and registers it.
func (s *server) addPeer(t testing.TB, name, address string) {
	t.Helper()
	s.register(t, name, framework.StartBackend(t, name, address))
}

func (s *server) register(t testing.TB, name string, backend *framework.Backend) {
	t.Helper()
	_, err := s.peers.Create(t.Context(), &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{backend.Address}, Ports: []v1alpha1.PeerPort{{Port: int32(backend.Port)}}},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (s *server) removePeer(t testing.TB, name string) {
	t.Helper()
	framework.Must(t, s.peers.Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func (s *server) patchPeer(t testing.TB, name, spec string) {
	t.Helper()
	_, err := s.peers.Patch(t.Context(), name, types.MergePatchType, []byte(`{"spec":`+spec+`}`), metav1.PatchOptions{})
	framework.Must(t, err)
}

func (s *server) createBinding(t testing.TB, name string, port int) error {
	_, err := s.bindings.Create(t.Context(), &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1alpha1.LBBindingSpec{
			PeerSelector: &metav1.LabelSelector{}, Ports: []v1alpha1.BindingPort{{Port: int32(port)}}, DrainTimeoutSeconds: new(int32(3600)),
		},
	}, metav1.CreateOptions{})
	return err
}

// addBinding returns the port of a new binding, once that is Ready.
func (s *server) addBinding(t testing.TB, name string) int {
	t.Helper()
	port := framework.FreePort()
	framework.Must(t, s.createBinding(t, name, port))
	s.awaitCondition(t, name, v1alpha1.ConditionReady, metav1.ConditionTrue)
	return port
}

// awaitCondition waits for a binding's condition to have a status. An absent one counts as False.
func (s *server) awaitCondition(t testing.TB, name, kind string, want metav1.ConditionStatus) (got metav1.Condition) {
	t.Helper()
	framework.Eventually(t, fmt.Sprintf("%s to be %s on %s", kind, want, name), func() error {
		binding, err := s.bindings.Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		got = metav1.Condition{Status: metav1.ConditionFalse}
		if found := meta.FindStatusCondition(binding.Status.Conditions, kind); found != nil {
			got = *found
		}
		if got.Status != want || binding.Status.ObservedGeneration != binding.Generation {
			return fmt.Errorf("its conditions are %+v", binding.Status.Conditions)
		}
		return nil
	})
	return got
}
