//go:build e2e

// Package cloud_test runs the server against moto, and against a recording cloud
// beside Kubernetes' own service controller.
package cloud_test

import (
	"flag"
	"fmt"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

const namespace = "default"

func TestMain(m *testing.M) {
	// These tests mostly wait, so more of them fit at once than there are cores.
	_ = flag.Set("test.parallel", "8")
	framework.Main(m)
}

// cloud is a recording cloud that outlives the servers which use it.
type cloud struct {
	*recordingcloud.Cloud
	configFile string
}

func startCloud(t *testing.T) cloud {
	c := recordingcloud.New()
	server := httptest.NewServer(c.Handler())
	t.Cleanup(server.Close)
	return cloud{c, framework.WriteFile(t, "cloud.yaml", "url: "+server.URL)}
}

// startServer runs the example of a server with another cloud linked in.
func (c cloud) startServer(t *testing.T, options framework.ServerOptions) server {
	t.Helper()
	options.Path = framework.Build(t, "./examples/custom-cloud")
	if options.ProviderConfig == "" {
		options.Flags = append(options.Flags, "--cloud-provider="+recordingcloud.Name, "--cloud-config="+c.configFile)
	}
	return server{framework.StartServer(t, options)}
}

// balancer finds the balancer of a Service, or with ".lbbinding" that of a binding.
func (c cloud) balancer(service string) (recordingcloud.Balancer, error) {
	found := slices.DeleteFunc(c.Balancers(), func(b recordingcloud.Balancer) bool { return b.Service.Name != service })
	if len(found) != 1 {
		return recordingcloud.Balancer{}, fmt.Errorf("%s has %d balancers", service, len(found))
	}
	return found[0], nil
}

func (c cloud) awaitNodes(t *testing.T, service string, want ...string) recordingcloud.Balancer {
	t.Helper()
	var balancer recordingcloud.Balancer
	framework.Eventually(t, "the nodes of "+service, func() (err error) {
		if balancer, err = c.balancer(service); err != nil {
			return err
		}
		return same(want, balancer.NodeNames())
	})
	return balancer
}

func (c cloud) count(verb recordingcloud.Verb, service string) int {
	return len(slices.DeleteFunc(c.Records(), func(r recordingcloud.Record) bool { return r.Verb != verb || r.Service != service }))
}

func same[T any](want, got T) error {
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		return fmt.Errorf("(-want +got):\n%s", diff)
	}
	return nil
}

func gone[T any](_ T, err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return fmt.Errorf("it is not gone (error: %w)", err)
}

type server struct{ *framework.Server }

func newBinding(name string) *v1alpha1.LBBinding {
	return &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1alpha1.LBBindingSpec{
			PeerSelector: &metav1.LabelSelector{},
			Ports:        []v1alpha1.BindingPort{{Port: 15432, TargetPort: new(intstr.FromString("pg"))}},
		},
	}
}

func newPeer(n int) *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("db-%d", n)},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{fmt.Sprintf("192.0.2.%d", n)},
			Ports:     []v1alpha1.PeerPort{{Name: "pg", Port: 5432}},
		},
	}
}

func (s server) createBinding(t *testing.T, binding *v1alpha1.LBBinding) {
	t.Helper()
	_, err := s.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (s server) createPeer(t *testing.T, peer *v1alpha1.PeerEndpoint) {
	t.Helper()
	_, err := s.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (s server) patchBinding(t *testing.T, name, patch string) {
	t.Helper()
	_, err := s.Peering.LBBindings(namespace).Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	framework.Must(t, err)
}

func (s server) patchPeer(t *testing.T, name, patch string) {
	t.Helper()
	_, err := s.Peering.PeerEndpoints(namespace).Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	framework.Must(t, err)
}

func (s server) deleteBinding(t *testing.T, name string) {
	t.Helper()
	framework.Must(t, s.Peering.LBBindings(namespace).Delete(t.Context(), name, metav1.DeleteOptions{}))
	s.awaitNoBinding(t, name)
}

func (s server) awaitNoBinding(t *testing.T, name string) {
	t.Helper()
	s.Await(t, "binding "+name+" to go", func() error {
		return gone(s.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{}))
	})
}

func (s server) heartbeat(t *testing.T, peer string, state v1alpha1.LeaseState) error {
	_, err := s.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), peer,
		&v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "test", State: state}}, metav1.CreateOptions{})
	return err
}

// hasCondition checks for a condition that is written as Type=Status/Reason.
func hasCondition(conditions []metav1.Condition, generation int64, want string) error {
	kind, _, _ := strings.Cut(want, "=")
	if c := meta.FindStatusCondition(conditions, kind); c == nil || c.ObservedGeneration != generation || fmt.Sprintf("%s=%s/%s", kind, c.Status, c.Reason) != want {
		return fmt.Errorf("generation %d has conditions %+v", generation, conditions)
	}
	return nil
}

func (s server) awaitBinding(t *testing.T, name, condition string) (binding *v1alpha1.LBBinding) {
	t.Helper()
	s.Await(t, name+" to have "+condition, func() (err error) {
		if binding, err = s.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{}); err != nil {
			return err
		}
		return hasCondition(binding.Status.Conditions, binding.Generation, condition)
	})
	return binding
}

func (s server) awaitPeer(t *testing.T, name, condition string) {
	t.Helper()
	s.Await(t, name+" to have "+condition, func() error {
		peer, err := s.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return hasCondition(peer.Status.Conditions, peer.Generation, condition)
	})
}

func (s server) awaitInstance(t *testing.T, name string, want *v1alpha1.InstanceStatus) {
	t.Helper()
	s.Await(t, "the instance of "+name, func() error {
		peer, err := s.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return same(want, peer.Status.Instance)
	})
}

func (s server) awaitSkipped(t *testing.T, name string, want map[string]string) {
	t.Helper()
	s.Await(t, "the skipped peers of "+name, func() error {
		binding, err := s.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		got := map[string]string{}
		for _, skipped := range binding.Status.Skipped {
			got[skipped.Name] = skipped.Reason
		}
		return same(want, got)
	})
}
