//go:build e2e

package address_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// bootstrapSite is hosts that are started with --bootstrap. Its Edge has no Site until the test gives it one.
type bootstrapSite struct {
	*framework.Edge
	address netip.Addr
	// manifest and token are the files that all the hosts are given.
	manifest, token string
}

func newBootstrapSite(t *testing.T) *bootstrapSite {
	segment, dir := framework.NewSegment(t), framework.TempDir(t)
	return &bootstrapSite{
		Edge:    &framework.Edge{Segment: segment, Visitor: segment.NewStation(t, "client")},
		address: segment.Spare4(0), manifest: filepath.Join(dir, "manifest.yaml"), token: filepath.Join(dir, "token"),
	}
}

func (s *bootstrapSite) writeManifest(t *testing.T, text string) {
	framework.Must(t, os.WriteFile(s.manifest, []byte(text), 0o600))
}

// webManifest has the binding "web", from EdgePort to one peer.
func (s *bootstrapSite) webManifest(name, address string, port int) string {
	return fmt.Sprintf(`apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: %s, labels: {app: web}}
spec: {addresses: [%s], ports: [{name: http, port: %d}]}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: web}
spec: {provider: edge, addresses: [%s], peerSelector: {matchLabels: {app: web}}, ports: [{port: %d}]}
`, name, address, port, s.address, framework.EdgePort)
}

// addHost returns a new host, and the command for it.
func (s *bootstrapSite) addHost(t *testing.T, flags ...string) (*framework.EdgeHost, framework.Command) {
	h := s.NewEdgeHost(t, fmt.Sprint("lb-", len(s.Hosts)+1))
	h.Namespace, s.Hosts = "peer-system", append(s.Hosts, h)
	framework.HAProxyIn(t, string(h.HAProxy()))
	return h, framework.Command{
		Name: h.Name, Hostname: h.Name, Host: h.Host, Path: framework.Binary(t, "peer-balancer"),
		Args: append([]string{"--bootstrap=" + s.manifest, "--state-dir=" + h.StateDir}, flags...),
		Env:  []string{"PATH=" + filepath.Dir(framework.Tool(t, "haproxy", ""))},
	}
}

func (s *bootstrapSite) startHosts(t *testing.T, count int, flags ...string) {
	for range count {
		h, command := s.addHost(t, flags...)
		h.Process = framework.Start(t, command)
	}
}

// invite writes the token that the hosts wait for, and waits until they have joined.
func (s *bootstrapSite) invite(t *testing.T, provider string) {
	token := framework.TokenIn(s.Invite(t, "balancer", "--provider", provider, "--uses", strconv.Itoa(len(s.Hosts))))
	framework.Must(t, os.WriteFile(s.token, []byte(token), 0o600))
	s.AwaitHosts(t)
}

func (s *bootstrapSite) awaitAdoption(t *testing.T, namespace, name string) {
	t.Helper()
	for _, h := range s.Hosts {
		h.AwaitLog(t, "A binding has adopted a balancer")
	}
	framework.Eventually(t, "the binding to be Ready", func() error { return s.HasReadyBackends(t.Context(), namespace, name, 1) })
}

func (s *bootstrapSite) awaitBackend(t *testing.T, want string) {
	t.Helper()
	framework.Eventually(t, want+" to answer", func() error {
		got, err := s.Visitor.Get("http://" + framework.AtEdgePort(s.address))
		if err == nil && got != want {
			err = fmt.Errorf("%s answers", got)
		}
		return err
	})
}

func expectNoControlPort(t *testing.T, hosts []*framework.EdgeHost) {
	t.Helper()
	for _, h := range hosts {
		if framework.Dial(framework.HostPort(h.Host.Address, framework.HeartbeatPort)) == nil {
			t.Errorf("%s listens for a server, although it has no certificate", h.Name)
		}
	}
}

// This is the procedure in docs/control-plane.md. Of the example's three kube-apiservers, only the first exists.
func TestAddressBootstrapFrontsAControlPlaneUntilABindingAdoptsIt(t *testing.T) {
	t.Parallel()
	s, port := newBootstrapSite(t), framework.FreePort()
	example, err := os.ReadFile(filepath.Join(framework.Root(t), "examples", "manifests", "control-plane.yaml"))
	framework.Must(t, err)
	manifest := strings.NewReplacer(
		"192.0.2.100", s.address.String(), "192.0.2.1", s.Gateway, "6443", strconv.Itoa(port),
		"192.0.2.2", s.NewStation(t, "cp-2").Address, "192.0.2.3", s.NewStation(t, "cp-3").Address,
	).Replace(string(example))
	s.writeManifest(t, manifest)
	s.startHosts(t, 2, "--join-file="+s.token)
	holder := s.AwaitHolder(t, s.address)
	expectNoControlPort(t, s.Hosts)

	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Address: s.Gateway, Port: port})
	config := rest.CopyConfig(kube.Config)
	config.Host, config.ServerName = "https://"+framework.HostPort(s.address.String(), 8443), "kubernetes"
	admin := framework.NewClient(t, config)
	framework.Eventually(t, "kube-apiserver to answer at the address", func() error {
		_, err := admin.Raw(t.Context(), "/readyz")
		return err
	})
	expectUnbroken, since := watchFrom(t, s.Visitor, config, admin), time.Now()
	expectUnbroken()

	t.Log("peer-apiserver is installed, and reaches kube-apiserver through the balancer too")
	s.Site = framework.StartSite(t, 1, framework.ServerOptions{Kube: kube, Address: s.Gateway, Flags: []string{"--kubeconfig=" + admin.Kubeconfig}})
	s.Client = admin
	s.Kubectl(t, "apply", "-f", s.manifest)
	s.invite(t, "control-plane")
	s.awaitAdoption(t, metav1.NamespaceSystem, "control-plane")
	expectUnbroken()
	framework.Eventually(t, "the hosts' verdicts", func() error {
		return framework.HasText(s.Kubectl(t, "peering", "status", "-n", metav1.NamespaceSystem, "lbbinding/control-plane"), "Passing")
	})

	t.Log("the file no longer has a say, even after a restart")
	s.writeManifest(t, strings.ReplaceAll(manifest, "port: 8443", "port: 9443"))
	for _, h := range s.Hosts {
		h.Restart(t)
		h.AwaitLog(t, "Ignoring an entry of the --bootstrap file")
	}
	s.AwaitHosts(t)
	s.Kubectl(t, "patch", "-n", metav1.NamespaceSystem, "lbbinding/control-plane", "--type=json", "-p",
		`[{"op": "add", "path": "/spec/ports/-", "value": {"name": "more", "port": 443}}]`)
	framework.Eventually(t, "the binding's new port", func() error { return framework.Dial(framework.HostPort(s.address.String(), 443)) })
	if framework.Dial(framework.HostPort(s.address.String(), 9443)) == nil {
		t.Error("the file's new port is open")
	}
	expectUnbroken()
	if changes := s.Changes(t, s.address, since); len(changes) > 0 {
		t.Errorf("the address did not stay on %s: %v", holder.Name, changes)
	}
}

// watchFrom starts a watch from a machine. The function that it returns makes an object, and ends the test unless
// that arrives on the watch's first connection.
func watchFrom(t *testing.T, machine *framework.Station, config *rest.Config, writer *framework.Client) (expectUnbroken func()) {
	var dials atomic.Int32
	config = rest.CopyConfig(config)
	config.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
		dials.Add(1)
		return machine.Dial(address, framework.Timeout)
	}
	watch, err := framework.NewClient(t, config).Kube.CoreV1().ConfigMaps(metav1.NamespaceDefault).Watch(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	t.Cleanup(watch.Stop)
	return func() {
		t.Helper()
		made, err := writer.Kube.CoreV1().ConfigMaps(metav1.NamespaceDefault).Create(t.Context(),
			&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "mark-"}}, metav1.CreateOptions{})
		framework.Must(t, err)
		select {
		case event := <-watch.ResultChan():
			if got, ok := event.Object.(*corev1.ConfigMap); !ok || got.Name != made.Name || dials.Load() != 1 {
				t.Fatalf("the watch got %+v after %d connections", event, dials.Load())
			}
		case <-time.After(framework.Timeout):
			t.Fatal("the watch has stalled")
		}
	}
}

func TestAddressBootstrapFailsOverByARPAlone(t *testing.T) {
	t.Parallel()
	for _, dataPlane := range []string{"haproxy", "proxy"} {
		t.Run(dataPlane, func(t *testing.T) {
			t.Parallel()
			s := newBootstrapSite(t)
			a, b := framework.StartBackend(t, "a", s.Gateway), framework.StartBackend(t, "b", s.Gateway)
			s.writeManifest(t, s.webManifest("a", a.Address, a.Port))
			s.startHosts(t, 2, "--provider="+dataPlane)
			first := s.AwaitServed(t, s.address)
			second := s.Others(first)[0]
			expectNoControlPort(t, s.Hosts)

			t.Log("the holder's machine is lost, and comes back with no file")
			first.PowerOff(t)
			s.AwaitServed(t, s.address, second)
			framework.Must(t, os.Remove(s.manifest))
			since := time.Now()
			first.PowerOn(t)
			for _, h := range s.Hosts {
				h.AwaitLog(t, "Cannot use the --bootstrap file", "no such file")
			}

			t.Log("the holder's peer-balancer is killed, and comes back with a broken file")
			second.Kill(t)
			s.AwaitServed(t, s.address, first)
			s.writeManifest(t, "kind: [")
			second.Start(t)
			second.AwaitLog(t, "Cannot use the --bootstrap file", "document 1: yaml")
			first.PowerOff(t)
			s.AwaitServed(t, s.address, second)
			if changes := s.Changes(t, s.address, since); changes.Shared() {
				t.Errorf("two hosts had the address: %v", changes)
			}

			t.Log("the file is mended, with another peer and then with another address")
			s.writeManifest(t, s.webManifest("b", b.Address, b.Port))
			s.awaitBackend(t, "b")
			old := s.address
			s.address = s.Spare4(1)
			s.writeManifest(t, s.webManifest("b", b.Address, b.Port))
			s.AwaitServed(t, s.address, second)
			if holders := s.Holders(t, old); len(holders) > 0 {
				t.Errorf("the old address is on %v", holders)
			}
		})
	}
}

// The built-in proxy would show any restart of the data plane, since its connections end with it.
func TestAddressBootstrapJoinsThroughItsOwnBalancer(t *testing.T) {
	t.Parallel()
	s, port := newBootstrapSite(t), framework.FreePort()
	backend := framework.StartBackend(t, "a", s.Gateway)
	web := s.webManifest("a", backend.Address, backend.Port)
	server := strings.NewReplacer("web", "server", fmt.Sprintf("[{port: %d}]", framework.EdgePort), "[{port: 443}]").Replace(s.webManifest("server", s.Gateway, port))
	s.writeManifest(t, web+"---\n"+server)
	s.startHosts(t, 1, "--provider=proxy", "--join-file="+s.token)
	host := s.AwaitServed(t, s.address)
	session := s.Visitor.OpenSession(t, framework.AtEdgePort(s.address))

	s.Site = framework.StartSite(t, 1, framework.ServerOptions{
		Address: s.Gateway, Port: port, Flags: []string{"--join-urls=https://" + framework.HostPort(s.address.String(), 443)},
	})
	s.invite(t, framework.EdgeProvider)

	t.Log("with no pool, a binding gets the host's own address, and none may adopt")
	peer, binding, _ := strings.Cut(web, "---\n")
	s.Apply(t, peer)
	if got := s.Bind(t, "plain"); len(got) != 1 || got[0].String() != host.Host.Address {
		t.Errorf("the binding has %v, and the host %s", got, host.Host.Address)
	}
	s.Kubectl(t, "delete", "lbbinding/plain")
	s.Apply(t, binding)
	s.awaitRefusal(t, "in no pool")
	pool := []string{fmt.Sprint(s.address, "-", s.Spare4(1))}
	s.SetProvider(t, v1alpha1.LBProviderSpec{Addresses: pool})
	s.awaitRefusal(t, "announces nothing")

	t.Log("with a pool that is announced, it adopts")
	s.SetProvider(t, v1alpha1.LBProviderSpec{Addresses: pool, Announce: v1alpha1.AnnounceLayer2})
	s.awaitAdoption(t, metav1.NamespaceDefault, "web")
	session.Expect(t, "a")

	t.Log("the pool keeps the address for the balancer that is not adopted")
	s.Kubectl(t, "delete", "lbbinding/web")
	session.AwaitCut(t)
	if got := s.Bind(t, "other"); len(got) != 1 || got[0] == s.address {
		t.Errorf("another binding got %v", got)
	}

	t.Log("a reboot with no server")
	s.Replicas[0].Stop(t)
	host.PowerOff(t)
	logged := len(host.Log())
	host.PowerOn(t)
	s.AwaitHolder(t, s.address)
	host.AwaitLog(t, "Ignoring an entry of the --bootstrap file", "default/web")
	s.Replicas[0].Start(t)
	host.Await(t, "the host to reach the server", func() error { return framework.HasText(host.Log()[logged:], "Registered") })
	if err := s.Serves(s.address); err == nil {
		t.Error("the deleted binding's entry is served again")
	}
}

func (s *bootstrapSite) awaitRefusal(t *testing.T, text string) {
	t.Helper()
	framework.Eventually(t, "the adoption to be refused", func() error {
		binding, err := s.Peering.LBBindings(metav1.NamespaceDefault).Get(t.Context(), "web", metav1.GetOptions{})
		if err != nil {
			return err
		}
		return framework.HasText(fmt.Sprint(meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionReady)), text)
	})
}

// The source of a connection to a Routed address is that address, and no interface with it has another to choose.
func TestAddressBootstrapNeverRegistersARoutedAddressAsTheHosts(t *testing.T) {
	t.Parallel()
	s, port := newBootstrapSite(t), framework.FreePort()
	s.address = netip.MustParsePrefix(routedPool4).Addr().Next()
	s.writeManifest(t, s.webManifest("server", s.Gateway, port)+fmt.Sprintf(`---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBProvider
metadata: {name: edge}
spec: {addresses: [%s], announce: Routed}
`, routedPool4))
	host, command := s.addHost(t, "--provider=proxy", "--join-file="+s.token)
	host.Host.Sysctl(t, "net.ipv4.conf.all.arp_ignore", "1")
	host.Host.Sysctl(t, "net.ipv4.conf.all.arp_announce", "2")
	host.Process = framework.Start(t, command)
	s.AwaitHolder(t, s.address)
	s.Site = framework.StartSite(t, 1, framework.ServerOptions{
		Address: s.Gateway, Port: port, Flags: []string{"--join-urls=https://" + framework.AtEdgePort(s.address)},
	})
	token := framework.TokenIn(s.Invite(t, "balancer", "--provider", framework.EdgeProvider))
	framework.Must(t, os.WriteFile(s.token, []byte(token), 0o600))
	host.AwaitLog(t, s.address.String()+" is a floating address", "--listen")

	host.SetFlags("--listen=" + framework.HostPort(host.Host.Address, framework.HeartbeatPort))
	host.Restart(t)
	s.AwaitHosts(t)
}
