//go:build e2e

// Package database tests the example manifests for databases with real Patroni, PostgreSQL, Redis and MariaDB,
// through the proxy and HAProxy at once.
package database

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var switchovers = flag.Int("switchovers", 3, "how many switchovers each database goes through")

func TestMain(m *testing.M) { framework.Main(m) }

// The names of a site's providers.
const (
	proxy   = "proxy"
	haproxy = "haproxy"
)

var providers = []string{proxy, haproxy}

// site is a standalone server with the two providers.
type site struct {
	*testing.T
	server  *framework.Server
	haproxy framework.HAProxy
	// balancer is nil if the server runs HAProxy itself.
	balancer *framework.Balancer
	// addresses has the IP that each provider listens on.
	addresses map[string]string
}

const providerConfig = "providers:\n- {name: proxy, proxy: {bindAddress: %s}}\n- {name: haproxy, %s}\n"

// newSite runs HAProxy beside the server.
func newSite(t *testing.T) *site {
	s := &site{T: t, haproxy: framework.HAProxyIn(t, framework.TempDir(t))}
	s.addresses = map[string]string{proxy: framework.NewAddress(t), haproxy: framework.NewAddress(t)}
	local := fmt.Sprintf("haproxy: {bindAddress: %s, stateDir: %q, binary: %q}", s.addresses[haproxy], s.haproxy, framework.Tool(t, "haproxy", ""))
	s.server = framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(providerConfig, s.addresses[proxy], local)})
	return s
}

// newSiteOn runs the server on one machine, and HAProxy under peer-balancer on another.
func newSiteOn(t *testing.T, serverHost, balancerHost *framework.Host) *site {
	s := &site{T: t, balancer: framework.NewBalancer(t, balancerHost)}
	s.haproxy, s.addresses = s.balancer.HAProxy, map[string]string{proxy: serverHost.Address, haproxy: balancerHost.Address}
	remote := fmt.Sprintf("remote: {urls: [%q]}", s.balancer.URL())
	s.server = framework.StartServer(t, framework.ServerOptions{Host: serverHost, ProviderConfig: fmt.Sprintf(providerConfig, s.addresses[proxy], remote)})
	s.balancer.Run(t, s.server, "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
	return s
}

func example(t *testing.T, file string) string {
	text, err := os.ReadFile(filepath.Join(framework.Root(t), "examples", "manifests", file))
	framework.Must(t, err)
	return string(text)
}

// bindingName is what apply calls a manifest's binding.
func bindingName(name, provider string) string { return name + "-" + provider }

// apply applies a manifest's bindings once for each provider. Only their names and providers change.
func (s *site) apply(manifest string) {
	for _, provider := range providers {
		s.server.Apply(s, regexp.MustCompile(`(?m)^  name: (.*)\nspec:$`).
			ReplaceAllString(manifest, "  name: "+bindingName("${1}", provider)+"\nspec:\n  provider: "+provider))
	}
}

// at returns the address at which clients reach a port of a provider.
func (s *site) at(provider string, port int) string {
	return framework.HostPort(s.addresses[provider], port)
}

// agentCommand returns the command of an agent with a peer's certificate, which has the label app=APP.
func (s *site) agentCommand(name, app, address string, flags ...string) framework.Command {
	return framework.Command{Name: "agent-" + name, Path: framework.Binary(s, "peer-agent"), Args: append([]string{
		"--kubeconfig=" + s.server.Issue(s, "peer", name, "--namespace=default", "--labels=app="+app),
		"--name=" + name, "--labels=app=" + app, "--address=" + address,
	}, flags...)}
}

func hasReason(conditions []metav1.Condition, reason string) error {
	if ready := meta.FindStatusCondition(conditions, v1alpha1.ConditionReady); ready == nil || ready.Reason != reason {
		return fmt.Errorf("its conditions are %+v", conditions)
	}
	return nil
}

// awaitPeer waits until a peer's Ready condition has this reason.
func (s *site) awaitPeer(name, reason string) {
	s.Helper()
	framework.Eventually(s, name+" to be "+reason, func() error {
		peer, err := s.server.Peering.PeerEndpoints("default").Get(s.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return hasReason(peer.Status.Conditions, reason)
	})
}

// awaitStatus waits until a manifest's binding has these counts and this reason for Ready, with each provider.
func (s *site) awaitStatus(name, reason string, want v1alpha1.BackendCounts) {
	s.Helper()
	for _, provider := range providers {
		name := bindingName(name, provider)
		framework.Eventually(s, fmt.Sprintf("%s to be %s with %+v", name, reason, want), func() error {
			binding, err := s.server.Peering.LBBindings("default").Get(s.Context(), name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			if got := binding.Status.Backends; got == nil || *got != want {
				return fmt.Errorf("it has %+v and %+v", got, binding.Status.Conditions)
			}
			return hasReason(binding.Status.Conditions, reason)
		})
	}
}

// hasVerdict returns nil if that is what a binding's balancer says of a peer at this moment.
func (s *site) hasVerdict(binding, peer string, want v1alpha1.CheckVerdict) error {
	view, err := s.server.Peering.LBBindings("default").GetBackends(s.Context(), binding, metav1.GetOptions{})
	if err != nil {
		return err
	}
	for _, backend := range view.Backends {
		if backend.Name == peer && backend.Check == want {
			return nil
		}
	}
	return fmt.Errorf("%s has the backends %+v", binding, view.Backends)
}

func (s *site) awaitVerdict(name, peer string, want v1alpha1.CheckVerdict) {
	s.Helper()
	for _, provider := range providers {
		framework.Eventually(s, fmt.Sprint(peer, " to be ", want), func() error { return s.hasVerdict(bindingName(name, provider), peer, want) })
	}
}

// failsWith returns nil if err has this text.
func failsWith(err error, text string) error {
	if err == nil || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("want an error with %q, got: %v", text, err) //nolint:errorlint // err may be nil.
	}
	return nil
}
