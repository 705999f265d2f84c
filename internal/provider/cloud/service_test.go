package cloud

import (
	"errors"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestABindingReachesTheCloudAsAServiceWithNodes(t *testing.T) {
	f := newFixture(t, Config{})
	spec := &f.request.Spec
	spec.Addresses = []netip.Addr{netip.MustParseAddr("2001:db8::1")}
	spec.SourceRanges = []netip.Prefix{netip.MustParsePrefix("2001:db8::/32")}
	spec.SessionAffinity, spec.Parameters = v1alpha1.SessionAffinityClientIP, map[string]string{"tier": "gold"}
	f.editBackend(func(b *provider.Backend) { b.NodeName, b.Zone = "n1", "a" })
	expect(t, "ingress", []v1alpha1.Ingress{{IP: "2001:db8::1"}}, f.ensure().Ingress)

	got := f.balancer()
	expect(t, "cluster", "prod", got.Cluster)
	expect(t, "Service", &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "db.lbbinding", UID: "0b1c", Annotations: spec.Parameters},
		Spec: corev1.ServiceSpec{
			Type:                          corev1.ServiceTypeLoadBalancer,
			Ports:                         []corev1.ServicePort{{Name: "pg", Protocol: "TCP", Port: 15432, NodePort: 5432, TargetPort: intstr.FromInt32(5432)}},
			SessionAffinity:               corev1.ServiceAffinityClientIP,
			SessionAffinityConfig:         &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(int32(10800))}},
			LoadBalancerIP:                "2001:db8::1",
			LoadBalancerSourceRanges:      []string{"2001:db8::/32"},
			ExternalTrafficPolicy:         corev1.ServiceExternalTrafficPolicyCluster,
			InternalTrafficPolicy:         new(corev1.ServiceInternalTrafficPolicyCluster),
			IPFamilies:                    []corev1.IPFamily{corev1.IPv6Protocol},
			IPFamilyPolicy:                new(corev1.IPFamilyPolicySingleStack),
			AllocateLoadBalancerNodePorts: new(true),
		},
	}, got.Service)
	if len(validation.IsDNS1123Label(got.Service.Name)) == 0 {
		t.Errorf("a real Service could be called %q", got.Service.Name)
	}
	expect(t, "Node", &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "n1", Labels: map[string]string{corev1.LabelHostname: "n1", corev1.LabelTopologyZone: "a"}},
		Spec:       corev1.NodeSpec{ProviderID: "recording://i-1"},
		Status: corev1.NodeStatus{
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}},
		},
	}, got.Nodes[0])
}

func webService() *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "web", UID: "real"},
		Spec: corev1.ServiceSpec{
			Type: corev1.ServiceTypeLoadBalancer, ClusterIP: "10.96.0.9",
			Ports: []corev1.ServicePort{{Protocol: "TCP", Port: 80, NodePort: 30080}},
		},
	}
}

// useService turns the request into that of a binding made from origin, in a host cluster that
// contains objects.
func (f *fixture) useService(origin *corev1.Service, objects ...runtime.Object) {
	h := f.provider.hostCluster
	h.exists, h.client = true, fake.NewClientset(objects...)
	h.informers = informers.NewSharedInformerFactory(h.client, 0)
	f.request.Spec = provider.Spec{
		Listeners: []provider.Listener{{Port: 80, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromInt32(30080))}},
		Service:   &v1alpha1.ServiceOrigin{Name: origin.Name, UID: origin.UID, SpecHash: SpecHash(origin)},
	}
}

func TestTheCloudSeesTheRealServiceAndNodes(t *testing.T) {
	f := newFixture(t, Config{})
	node := buildNode(&f.request.Backends[0])
	node.Labels["pool"] = "spot"
	f.useService(webService(), webService(), node)
	f.editBackend(func(b *provider.Backend) { b.Node = true })
	f.ensure()
	expect(t, "spec", webService().Spec, f.balancer().Service.Spec)
	expect(t, "labels", node.Labels, f.balancer().Nodes[0].Labels)
}

func TestAChangedOrDeletedServiceIsRebuiltFromItsBinding(t *testing.T) {
	edited, recreated := webService(), webService()
	edited.Spec.Ports[0].Port, recreated.UID = 81, "another"
	for name, objects := range map[string][]runtime.Object{"gone": nil, "edited": {edited}, "replaced": {recreated}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Config{})
			f.useService(webService(), objects...)
			_, err := f.provider.Ensure(t.Context(), f.request)
			if _, ok := errors.AsType[*provider.RetryError](err); !ok {
				t.Errorf("got %v, want one wait for the newer spec", err)
			}
			f.ensure()
			got := f.balancer().Service
			if port := got.Spec.Ports[0]; got.Name != "web" || got.UID != "real" || port.Port != 80 || port.NodePort != 30080 {
				t.Errorf("the cloud saw %+v", got)
			}
		})
	}
}

func TestAServiceThatIsBeingDeletedIsNotEnsured(t *testing.T) {
	f := newFixture(t, Config{})
	service := webService()
	service.DeletionTimestamp = new(metav1.Now())
	f.useService(service, service)
	_, err := f.provider.Ensure(t.Context(), f.request)
	if _, ok := errors.AsType[*provider.RetryError](err); !ok {
		t.Errorf("got %v, want to be told to wait", err)
	}
	f.expectCalls()
}

func TestSpecHashFollowsWhatACloudReads(t *testing.T) {
	for name, test := range map[string]struct {
		edit    func(*corev1.Service)
		changes bool
	}{
		"appProtocol": {func(s *corev1.Service) { s.Spec.Ports[0].AppProtocol = new("h2") }, true},
		"annotation":  {func(s *corev1.Service) { s.Annotations = map[string]string{"a": ""} }, true},
		"last apply":  {func(s *corev1.Service) { s.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: "{}"} }, false},
		"finalizer":   {func(s *corev1.Service) { s.Finalizers = []string{"a"} }, false},
		"status":      {func(s *corev1.Service) { s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{Hostname: "a"}} }, false},
	} {
		service := webService()
		test.edit(service)
		expect(t, name+" changes the hash", test.changes, SpecHash(service) != SpecHash(webService()))
	}
}
