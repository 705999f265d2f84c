//go:build e2e

package framework

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// EdgeProvider is the name of an Edge's LBProvider.
	EdgeProvider = "edge"
	// EdgePort is where the bindings of Edge.Bind listen.
	EdgePort = 80
	// HeartbeatPort is the hosts' control port, between which their heartbeats go by UDP.
	HeartbeatPort = 7443

	hostMetricsPort = 7444
)

// EdgeOptions describes an Edge. The zero value has a standalone server and no hosts yet.
type EdgeOptions struct {
	// Segment defaults to a new one.
	Segment *Segment
	// Server is for the one replica, which by default listens at the segment's gateway. Kube makes it aggregated.
	Server ServerOptions
	// Provider defaults to Layer2 with a pool of the first eight spare addresses of each family.
	Provider *v1alpha1.LBProviderSpec
	// Hosts is how many hosts join. They are named lb-1, lb-2 and so on.
	Hosts int
	// DataPlane is the hosts' --provider, and defaults to haproxy.
	DataPlane string
}

// Edge is a Site with the LBProvider "edge", whose hosts share a Segment with a client.
type Edge struct {
	*Site
	*Segment
	Hosts []*EdgeHost
	// Visitor is the client's machine.
	Visitor *Station

	dataPlane string
	// invitation is the command with which hosts join.
	invitation string
}

// EdgeHost is a balancer host on a Segment.
type EdgeHost struct {
	*Machine
	Station *Station
}

// StartEdge starts an Edge, and waits until its hosts are Ready.
func StartEdge(t testing.TB, options EdgeOptions) *Edge {
	t.Helper()
	e := &Edge{Segment: options.Segment, dataPlane: cmp.Or(options.DataPlane, "haproxy")}
	if e.Segment == nil {
		e.Segment = NewSegment(t)
	}
	e.Visitor = e.NewStation(t, "client")
	if options.Server.Host == nil {
		options.Server.Address = cmp.Or(options.Server.Address, e.Gateway)
	}
	e.Site = StartSite(t, 1, options.Server)
	e.SetProvider(t, *cmp.Or(options.Provider, &v1alpha1.LBProviderSpec{
		Addresses: []string{fmt.Sprint(e.Spare4(0), "-", e.Spare4(7)), fmt.Sprint(e.Spare6(0), "-", e.Spare6(7))},
		Announce:  v1alpha1.AnnounceLayer2,
	}))
	for i := range options.Hosts {
		e.Join(t, e.NewEdgeHost(t, fmt.Sprint("lb-", i+1)))
	}
	e.AwaitHosts(t)
	return e
}

// SetProvider creates the LBProvider, or replaces its spec.
func (e *Edge) SetProvider(t testing.TB, spec v1alpha1.LBProviderSpec) {
	t.Helper()
	providers := e.Peering.LBProviders()
	Must(t, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		provider, err := providers.Get(t.Context(), EdgeProvider, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			_, err = providers.Create(t.Context(), &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: EdgeProvider}, Spec: spec}, metav1.CreateOptions{})
		} else if err == nil {
			provider.Spec = spec
			_, err = providers.Update(t.Context(), provider, metav1.UpdateOptions{})
		}
		return err
	}))
}

// NewEdgeHost puts a machine on the segment, on which nothing runs yet.
func (s *Segment) NewEdgeHost(t testing.TB, name string) *EdgeHost {
	t.Helper()
	station := s.NewStation(t, name)
	return &EdgeHost{Machine: NewMachine(t, name, station.Host), Station: station}
}

// Join starts peer-balancer on a host with the command that "kubectl peering invite" prints and these flags, and
// adds the host to Hosts. It does not wait.
func (e *Edge) Join(t testing.TB, h *EdgeHost, flags ...string) *EdgeHost {
	t.Helper()
	if e.invitation == "" {
		e.invitation = e.Invite(t, "balancer", "--provider", EdgeProvider, "--uses", "10")
	}
	h.Run(t, e.invitation, append([]string{"--provider=" + e.dataPlane, fmt.Sprint("--metrics-address=:", hostMetricsPort)}, flags...)...)
	e.Hosts = append(e.Hosts, h)
	return h
}

// AwaitHosts waits until all of Hosts are Ready.
func (e *Edge) AwaitHosts(t testing.TB) {
	t.Helper()
	for _, h := range e.Hosts {
		e.AwaitReady(t, h.Machine)
	}
}

// AddBackend starts a backend at the gateway, and declares it as a peer with the label app=web.
func (e *Edge) AddBackend(t testing.TB, name string) *Backend {
	t.Helper()
	backend := StartBackend(t, name, e.Gateway)
	_, err := e.Peering.PeerEndpoints(metav1.NamespaceDefault).Create(t.Context(), backend.Peer("web"), metav1.CreateOptions{})
	Must(t, err)
	return backend
}

// NewEdgeBinding returns an LBBinding from EdgePort to the backends of Edge.AddBackend.
func NewEdgeBinding(name string, addresses ...netip.Addr) *v1alpha1.LBBinding {
	binding := NewBinding(name, "web")
	binding.Spec.Provider, binding.Spec.Ports[0].Port = EdgeProvider, EdgePort
	for _, address := range addresses {
		binding.Spec.Addresses = append(binding.Spec.Addresses, address.String())
	}
	return binding
}

// Create creates a binding in the namespace "default".
func (e *Edge) Create(t testing.TB, binding *v1alpha1.LBBinding) {
	t.Helper()
	_, err := e.Peering.LBBindings(metav1.NamespaceDefault).Create(t.Context(), binding, metav1.CreateOptions{})
	Must(t, err)
}

// Bind creates what NewEdgeBinding returns, and then calls AwaitIngress.
func (e *Edge) Bind(t testing.TB, name string, addresses ...netip.Addr) []netip.Addr {
	t.Helper()
	e.Create(t, NewEdgeBinding(name, addresses...))
	return e.AwaitIngress(t, name)
}

// AwaitIngress waits until a binding is Ready and not Degraded, and returns its addresses, IPv4 first.
func (e *Edge) AwaitIngress(t testing.TB, name string) (addresses []netip.Addr) {
	t.Helper()
	Eventually(t, "the binding "+name+" to be Ready", func() error {
		binding, err := e.Peering.LBBindings(metav1.NamespaceDefault).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if conditions := binding.Status.Conditions; len(binding.Status.Ingress) == 0 ||
			!meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionReady) || meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionDegraded) {
			return fmt.Errorf("it has the ingress %+v and the conditions %+v", binding.Status.Ingress, conditions)
		}
		for _, ingress := range binding.Status.Ingress {
			addresses = append(addresses, netip.MustParseAddr(ingress.IP))
		}
		return nil
	})
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// AtEdgePort returns an address with EdgePort.
func AtEdgePort(address netip.Addr) string { return HostPort(address.String(), EdgePort) }

// Serves returns nil if a backend answers the Visitor at that address.
func (e *Edge) Serves(address netip.Addr) error {
	_, err := e.Visitor.Get("http://" + AtEdgePort(address))
	return err
}

// AwaitHolder waits until exactly one machine has the address, and it is one of the candidates, or of Hosts
// if there are none. It returns that host.
func (e *Edge) AwaitHolder(t testing.TB, address netip.Addr, candidates ...*EdgeHost) (holder *EdgeHost) {
	t.Helper()
	if len(candidates) == 0 {
		candidates = e.Hosts
	}
	Eventually(t, fmt.Sprint("one holder of ", address), func() error {
		names := e.Holders(t, address)
		i := slices.IndexFunc(candidates, func(h *EdgeHost) bool { return slices.Equal(names, []string{h.Name}) })
		if i < 0 {
			return fmt.Errorf("it is on %q", names)
		}
		holder = candidates[i]
		return nil
	})
	return holder
}

// AwaitServed is AwaitHolder, and also waits until the Visitor gets an answer at the address.
func (e *Edge) AwaitServed(t testing.TB, address netip.Addr, candidates ...*EdgeHost) *EdgeHost {
	t.Helper()
	e.AwaitHolder(t, address, candidates...)
	Eventually(t, fmt.Sprint("an answer at ", address), func() error { return e.Serves(address) })
	return e.AwaitHolder(t, address, candidates...)
}

// Others returns Hosts without these.
func (e *Edge) Others(hosts ...*EdgeHost) []*EdgeHost {
	return slices.DeleteFunc(slices.Clone(e.Hosts), func(h *EdgeHost) bool { return slices.Contains(hosts, h) })
}

// PowerOff loses the machine with no last packet. Only its state directory is left.
func (h *EdgeHost) PowerOff(t testing.TB) {
	t.Helper()
	h.Station.Cut(t)
	h.Kill(t)
	if h.HAProxy().Master() != 0 {
		Must(t, h.HAProxy().Signal(syscall.SIGKILL))
	}
	h.Station.Forget(t)
}

// PowerOn boots the machine after PowerOff. It does not wait.
func (h *EdgeHost) PowerOn(t testing.TB) {
	t.Helper()
	h.Station.Heal(t)
	h.Start(t)
}

// Metric is Server.Metric for a host that Edge.Join has started. It waits until the host answers.
func (h *EdgeHost) Metric(t testing.TB, name string, labels ...string) float64 {
	t.Helper()
	var text string
	h.Await(t, "the metrics of "+h.Name, func() (err error) {
		text, err = h.Host.Get("http://" + HostPort(Loopback, hostMetricsPort) + "/metrics")
		return err
	})
	return sumSeries(t, text, name, labels)
}

// SetDrain drains a host, or undoes that. It does not wait.
func (e *Edge) SetDrain(t testing.TB, h *EdgeHost, drain bool) {
	t.Helper()
	patch := fmt.Appendf(nil, `{"spec": {"drain": %t}}`, drain)
	_, err := e.Peering.PeerEndpoints(h.Namespace).Patch(t.Context(), h.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	Must(t, err)
}

// Gather moves the addresses to one host, by draining the others until it serves them all.
func (e *Edge) Gather(t testing.TB, holder *EdgeHost, addresses ...netip.Addr) {
	t.Helper()
	for _, other := range e.Others(holder) {
		e.SetDrain(t, other, true)
		// Otherwise the drain could arrive after the wait for its end.
		other.awaitDrainOrder(t, true)
	}
	for _, address := range addresses {
		e.AwaitServed(t, address, holder)
	}
	for _, other := range e.Others(holder) {
		e.SetDrain(t, other, false)
		// Until it has been told, it would hand over whatever it takes.
		other.awaitDrainOrder(t, false)
	}
}

// awaitDrainOrder waits until the host has saved this order from the server. No status shows that.
func (h *EdgeHost) awaitDrainOrder(t testing.TB, drained bool) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%s to have drained=%t", h.Name, drained), func() error {
		state, err := os.ReadFile(filepath.Join(h.StateDir, "addresses.json"))
		if err == nil && bytes.Contains(state, []byte(`"drained":true`)) != drained {
			err = errors.New("its orders say otherwise")
		}
		return err
	})
}

// AwaitHealthy waits until the LBProvider has all of Hosts ready, and is not Degraded.
func (e *Edge) AwaitHealthy(t testing.TB) {
	t.Helper()
	Eventually(t, "a healthy provider", func() error {
		provider, err := e.Peering.LBProviders().Get(t.Context(), EdgeProvider, metav1.GetOptions{})
		if err != nil {
			return err
		}
		status := provider.Status
		if len(status.Hosts) != len(e.Hosts) || slices.ContainsFunc(status.Hosts, func(h v1alpha1.ProviderHost) bool { return !h.Ready }) ||
			meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionDegraded) {
			return fmt.Errorf("it has the hosts %+v and the conditions %+v", status.Hosts, status.Conditions)
		}
		return nil
	})
}
