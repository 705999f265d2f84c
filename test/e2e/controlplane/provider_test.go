//go:build e2e

package controlplane

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// newProvider returns a provider whose requests carry the test's name.
func newProvider(t *testing.T, kube *framework.KubeAPIServer) provider.Provider {
	config := rest.CopyConfig(kube.Config)
	config.UserAgent, config.WarningHandler = t.Name(), rest.NoWarnings{}
	p, err := service.New(service.Config{}, kubernetes.NewForConfigOrDie(config))
	framework.Must(t, err)
	return p
}

func testConformance(t *testing.T, kube *framework.KubeAPIServer) {
	conformance.Run(t, conformance.Config{
		New:     func(t *testing.T) provider.Provider { return newProvider(t, kube) },
		Restart: func(t *testing.T, _ provider.Provider) provider.Provider { return newProvider(t, kube) },
		Targets: func(t *testing.T, ref provider.Ref) (targets []netip.Addr) {
			for _, endpoint := range published(t, kube, ref.Namespace, ref.Name) {
				if !strings.HasPrefix(endpoint, "!") {
					targets = append(targets, netip.MustParseAddrPort(endpoint).Addr())
				}
			}
			return targets
		},
	})
}

// direct calls the service provider directly, with no server and no binding, for a balancer in the namespace
// "default".
type direct struct {
	*testing.T
	kube     *framework.KubeAPIServer
	provider provider.Provider
	request  provider.Request
}

func newDirect(t *testing.T, kube *framework.KubeAPIServer, name string, backends int) *direct {
	d := &direct{T: t, kube: kube, provider: newProvider(t, kube)}
	d.request.Ref = provider.Ref{ID: "id-" + name, Namespace: "default", Name: name}
	d.request.Spec.Parameters = map[string]string{}
	d.request.Spec.Listeners = []provider.Listener{{Name: "pg", Port: 5432, Protocol: v1alpha1.ProtocolTCP}, {Name: "dns", Port: 53, Protocol: v1alpha1.ProtocolUDP}}
	for i := range backends {
		d.request.Backends = append(d.request.Backends, provider.Backend{
			Name: fmt.Sprintf("b%03d", i), State: provider.BackendReady, Weight: 1, Hostname: fmt.Sprint("b", i), Zone: "a", NodeName: "n1",
			Addresses: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), netip.MustParseAddr(fmt.Sprintf("2001:db8::%x", i+1))},
		})
	}
	return d
}

func (d *direct) ensure() provider.Status {
	d.Helper()
	status, err := d.provider.Ensure(d.Context(), d.request)
	framework.Must(d, err)
	return status
}

func (d *direct) expectConflict(want string) {
	d.Helper()
	_, err := d.provider.Ensure(d.Context(), d.request)
	if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict || !strings.Contains(refused.Message, want) {
		d.Fatalf("got error %v, want a conflict with %q", err, want)
	}
}

func (d *direct) service(name string) *corev1.Service {
	d.Helper()
	found, err := d.kube.Kube.CoreV1().Services("default").Get(d.Context(), name, metav1.GetOptions{})
	framework.Must(d, err)
	return found
}

func (d *direct) endpoints(name string) (*corev1.Endpoints, error) { //nolint:staticcheck // The provider writes these too.
	return d.kube.Kube.CoreV1().Endpoints("default").Get(d.Context(), name, metav1.GetOptions{})
}

func testExactWrites(t *testing.T, kube *framework.KubeAPIServer) {
	d := newDirect(t, kube, "large", 101)
	var want []string
	expect := func(more ...string) {
		t.Helper()
		d.ensure()
		want = append(want, more...)
		// The audit log is written after the response, so an unexpected write may only show at the next step.
		framework.Eventually(t, "the writes", func() error {
			if diff := cmp.Diff(want, writes(t, kube, t.Name())); diff != "" {
				return errors.New(diff)
			}
			return nil
		})
	}
	expect(slices.Concat([]string{"create services"}, slices.Repeat([]string{"create endpointslices"}, 4), []string{"create endpoints"})...)
	if spec := d.service("large").Spec; spec.ClusterIP != corev1.ClusterIPNone || spec.Selector != nil {
		t.Errorf("the Service is %+v", spec)
	}
	if endpoints, err := d.endpoints("large"); err != nil || endpoints.Labels[discoveryv1.LabelSkipMirror] != "true" {
		t.Errorf("the Endpoints are %+v, %v", endpoints, err)
	}
	if e := slicesOf(t, kube, "default", "large")[0].Endpoints[0]; *e.Zone != "a" || *e.NodeName != "n1" || e.Hostname == nil {
		t.Errorf("an endpoint is %+v", e)
	}

	expect()
	d.request.Backends[3].State = provider.BackendDraining
	expect("update endpointslices", "update endpointslices", "update endpoints")
	expect()
	d.request.Spec.Parameters["legacyEndpoints"] = "false"
	expect("delete endpoints")
}

func testParameters(t *testing.T, kube *framework.KubeAPIServer) {
	d := newDirect(t, kube, "first", 1)
	d.ensure()
	parameters := d.request.Spec.Parameters

	parameters["clusterIP"] = "10.96.0.50"
	want := []v1alpha1.Ingress{{Hostname: "first.default.svc.cluster.local"}, {IP: "10.96.0.50"}}
	if diff := cmp.Diff(want, d.ensure().Ingress); diff != "" {
		t.Error(diff)
	}
	if _, err := d.endpoints("first"); err != nil {
		t.Errorf("after the Service was replaced: %v", err)
	}

	before := d.service("first")
	parameters["clusterIP"] = d.service("kubernetes").Spec.ClusterIP
	d.expectConflict("clusterIP")
	if after := d.service("first"); after.ResourceVersion != before.ResourceVersion {
		t.Errorf("a refused address changed the Service to %+v", after)
	}

	parameters["clusterIP"], parameters["serviceName"], parameters["publishNotReadyAddresses"] = "Auto", "second", "true"
	d.request.Backends[0].State = provider.BackendNotReady
	if status := d.ensure(); status.Ingress[1].IP != d.service("second").Spec.ClusterIP {
		t.Errorf("got %+v", status)
	}
	expectPublished(t, kube, "default", "second", "192.0.2.1:5432")
	expectPublished(t, kube, "default", "first")
}

func testForeignService(t *testing.T, kube *framework.KubeAPIServer) {
	d := newDirect(t, kube, "theirs", 1)
	d.ensure()
	kube.Kubectl(t, "delete", "service", "theirs")
	kube.Kubectl(t, "create", "service", "clusterip", "theirs", "--tcp=80")
	before := d.service("theirs")

	d.expectConflict("does not belong to this binding")
	expectPublished(t, kube, "default", "theirs")
	framework.Must(t, d.provider.Delete(t.Context(), d.request.Balancer))
	if after := d.service("theirs"); after.ResourceVersion != before.ResourceVersion {
		t.Errorf("their Service has become %+v", after)
	}
}
