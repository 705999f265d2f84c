//go:build e2e

package address_test

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pires/go-proxyproto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	edgeClass     = "example.com/edge"
	kubeProxyPort = 10256
)

// cluster is an Edge with a host cluster, whose Nodes are machines on the same segment.
type cluster struct {
	*framework.Edge
	nodes []*node
}

// node stands in for a machine that runs kube-proxy.
type node struct {
	*framework.Station
	// unhealthy fails kube-proxy's own check, and hasPods passes that of each Local Service.
	unhealthy, hasPods atomic.Bool
}

// startCluster starts the Nodes a, b and c, and two balancer hosts. The provider has no pool yet.
func startCluster(t *testing.T, dataPlane string) *cluster {
	t.Helper()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Flags: []string{"--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112"}})
	c := &cluster{Edge: framework.StartEdge(t, framework.EdgeOptions{
		Server: framework.ServerOptions{Kube: kube}, Provider: &v1alpha1.LBProviderSpec{LoadBalancerClass: edgeClass}, Hosts: 2, DataPlane: dataPlane,
	})}
	for _, name := range []string{"a", "b", "c"} {
		n := &node{Station: c.NewStation(t, name)}
		n.serveCheck(t, kubeProxyPort, func() bool { return !n.unhealthy.Load() })
		_, err := c.Kube.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
				{Type: corev1.NodeInternalIP, Address: n.Address}, {Type: corev1.NodeInternalIP, Address: n.Address6},
			}},
		}, metav1.CreateOptions{})
		framework.Must(t, err)
		c.nodes = append(c.nodes, n)
	}
	return c
}

// addPool gives the provider a pool. The allow list admits no annotation that is not ours.
func (c *cluster) addPool(t *testing.T) {
	t.Helper()
	c.SetProvider(t, v1alpha1.LBProviderSpec{
		LoadBalancerClass: edgeClass, Announce: v1alpha1.AnnounceLayer2,
		Addresses: []string{fmt.Sprint(c.Spare4(0), "-", c.Spare4(14)), fmt.Sprint(c.Spare6(0), "-", c.Spare6(14))},
		Allow:     v1alpha1.ProviderAllow{Parameters: v1alpha1.AllowedValues{}},
	})
}

func (n *node) listen(t *testing.T, address string, port int32) (listener net.Listener) {
	t.Helper()
	framework.Must(t, n.Do(func() (err error) {
		listener, err = net.Listen("tcp", framework.HostPort(address, int(port)))
		return err
	}))
	return listener
}

func serveHTTP(t *testing.T, listener net.Listener, handler http.HandlerFunc) {
	server := &http.Server{ReadHeaderTimeout: framework.Timeout, Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

func (n *node) serveCheck(t *testing.T, port int32, passes func() bool) {
	t.Helper()
	serveHTTP(t, n.listen(t, "", port), func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/healthz" || !passes() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
}

// serveService opens a Service's ports as kube-proxy would: its node port only in its own families.
// That answers SERVICE@NODE, or the client's address at /client.
func (n *node) serveService(t *testing.T, service *corev1.Service) {
	t.Helper()
	for _, family := range service.Spec.IPFamilies {
		address := map[corev1.IPFamily]string{corev1.IPv4Protocol: n.Address, corev1.IPv6Protocol: n.Address6}[family]
		listener := n.listen(t, address, service.Spec.Ports[0].NodePort)
		if service.Annotations[v1alpha1.AnnotationProxyProtocol] == "true" {
			listener = &proxyproto.Listener{Listener: listener}
		}
		serveHTTP(t, listener, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/client" {
				_, _ = fmt.Fprint(w, netip.MustParseAddrPort(r.RemoteAddr).Addr())
			} else {
				_, _ = fmt.Fprint(w, service.Name, "@", n.Name)
			}
		})
	}
	if port := service.Spec.HealthCheckNodePort; port != 0 {
		n.serveCheck(t, port, n.hasPods.Load)
	}
}

// newService returns a Service of the provider's class on port 443. Annotations come as a key and then its value.
func newService(name string, annotations ...string) *corev1.Service {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, LoadBalancerClass: new(edgeClass), Ports: []corev1.ServicePort{{Port: 443}}},
	}
	for pair := range slices.Chunk(annotations, 2) {
		metav1.SetMetaDataAnnotation(&service.ObjectMeta, pair[0], pair[1])
	}
	return service
}

// create creates a Service, whose ports the Nodes serve until the test ends.
func (c *cluster) create(t *testing.T, service *corev1.Service) {
	t.Helper()
	service, err := c.Kube.CoreV1().Services(metav1.NamespaceDefault).Create(t.Context(), service, metav1.CreateOptions{})
	framework.Must(t, err)
	for _, n := range c.nodes {
		n.serveService(t, service)
	}
}

// expose creates a Service, and returns the addresses in its status once there are any.
func (c *cluster) expose(t *testing.T, service *corev1.Service) []netip.Addr {
	t.Helper()
	c.create(t, service)
	return c.awaitServiceIngress(t, service.Name, func(all []netip.Addr) bool { return len(all) > 0 })
}

func (c *cluster) awaitServiceIngress(t *testing.T, name string, wanted func([]netip.Addr) bool) (addresses []netip.Addr) {
	t.Helper()
	framework.Eventually(t, "the addresses of the Service "+name, func() error {
		service, err := c.Kube.CoreV1().Services(metav1.NamespaceDefault).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		addresses = nil
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			addresses = append(addresses, netip.MustParseAddr(ingress.IP))
		}
		if !wanted(addresses) {
			return fmt.Errorf("it has %v", addresses)
		}
		return nil
	})
	return addresses
}

func urlOf(address netip.Addr, port int) string {
	return "http://" + framework.HostPort(address.String(), port)
}

// awaitNodes waits until the client's connections to url reach the Service on all of these Nodes, and no other.
func (c *cluster) awaitNodes(t *testing.T, url, service string, nodes ...string) {
	t.Helper()
	var want []string
	for _, node := range nodes {
		want = append(want, service+"@"+node)
	}
	framework.Eventually(t, fmt.Sprint(url, " to lead to ", want), func() error {
		var got []string
		for range 3 * len(c.nodes) {
			answer, err := c.Visitor.Get(url)
			if err != nil {
				return err
			}
			got = append(got, answer)
		}
		slices.Sort(got)
		if got = slices.Compact(got); !slices.Equal(got, want) {
			return fmt.Errorf("it leads to %q", got)
		}
		return nil
	})
}

// awaitSummary waits until a Service's binding has these counts, and these reasons for Ready and any Degraded.
func (c *cluster) awaitSummary(t *testing.T, service, want string) {
	t.Helper()
	framework.Eventually(t, "the binding of "+service+" to show "+want, func() error {
		binding, err := c.Peering.LBBindings(metav1.NamespaceDefault).Get(t.Context(), "service-"+service, metav1.GetOptions{})
		if err != nil {
			return err
		}
		var words []string
		if counts := binding.Status.Backends; counts != nil {
			words = append(words, fmt.Sprintf("ready=%d failing=%d", counts.Ready, counts.Failing))
		}
		for _, kind := range []string{v1alpha1.ConditionReady, v1alpha1.ConditionDegraded} {
			if condition := meta.FindStatusCondition(binding.Status.Conditions, kind); condition != nil {
				words = append(words, condition.Reason)
			}
		}
		if got := strings.Join(words, " "); got != want {
			return fmt.Errorf("it shows %s, with the conditions %+v", got, binding.Status.Conditions)
		}
		return nil
	})
}

// awaitWarning waits until a Service has a Warning Event with this reason, and these parts in its message.
func (c *cluster) awaitWarning(t *testing.T, service, reason string, parts ...string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("the warning ", reason, " with ", parts), func() error {
		list, err := c.Kube.CoreV1().Events(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{
			FieldSelector: "type=Warning,involvedObject.kind=Service,involvedObject.name=" + service + ",reason=" + reason,
		})
		if err != nil {
			return err
		}
		var messages strings.Builder
		for _, event := range list.Items {
			fmt.Fprintln(&messages, event.Message)
		}
		return framework.HasText(messages.String(), parts...)
	})
}
