//go:build e2e

package controlplane

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// balancerURL has the port that examples/manifests/kube-apiserver-balancer.yaml sets.
const balancerURL = "https://127.0.0.1:6443"

type controlPlane struct {
	kubes  []*framework.KubeAPIServer
	server *framework.Server
	// latest has the address of the server that last answered over HTTP/2.
	latest atomic.Pointer[string]
}

func TestControlPlaneKubeAPIServers(t *testing.T) {
	t.Parallel()
	var c controlPlane
	for i, version := range []string{"1.34", "1.33", "1.33"} {
		options := framework.KubeOptions{Version: version, Address: framework.NewAddress(t), Hostname: fmt.Sprint("cp-", i)}
		if i > 0 {
			options.Join = c.kubes[0]
		}
		options.Flags = []string{"--goaway-chance=0.02"}
		// The last kube-apiserver has the feature gate off, so its identity Lease does not name its address.
		if i < 2 {
			options.Flags = append(options.Flags, "--feature-gates=UnknownVersionInteroperabilityProxy=true")
		}
		c.kubes = append(c.kubes, framework.StartKubeAPIServer(t, options))
	}
	c.server = framework.StartServer(t, framework.ServerOptions{
		Kube:           c.kubes[0],
		ProviderConfig: "providers: [{name: edge, haproxy: {stateDir: " + framework.TempDir(t) + "}}]",
	})

	t.Run("AreListed", c.expectListed)
	c.server.Direct.Kubectl(t, "apply", "-f", example(t, "kube-apiserver-balancer.yaml"))
	c.expectAllReady(t)
	// From here on, the test fails if a kube-apiserver gets no CPU for two seconds.
	framework.Exclusive(t)
	t.Run("RollingUpgradeFailsNoRequest", c.upgradeInTurn)
	t.Run("VersionsFollow", c.expectListed)
	t.Run("FrozenIsNotReadyInTime", c.freezeOne)
	// kubes[0] is the kube-apiserver that peer-apiserver itself talks to.
	t.Run("KilledIsNotReadyInTime", func(t *testing.T) { c.expectNotReadyInTime(t, c.kubes[0], "killed", c.kubes[0].Kill) })
}

func peerName(kube *framework.KubeAPIServer) string {
	return "kube-apiserver-" + strings.ReplaceAll(kube.Address, ".", "-")
}

func (c *controlPlane) expectListed(t *testing.T) {
	var want []string
	for i, kube := range c.kubes {
		// Ask the binary for its version, so that the expected value does not come from the same source as
		// discovery's.
		out, err := framework.Run(framework.Command{Path: kube.Path, Args: []string{"--version"}}, "")
		framework.Must(t, err)
		hostname := []string{"cp-0", "cp-1", ""}[i]
		want = append(want, fmt.Sprintf("%s [%s] %d %s %q %t Ready", peerName(kube), kube.Address, kube.Port, strings.Fields(out)[1], hostname, hostname != ""))
	}
	expectDiscovered(t, c.server, v1alpha1.RoleKubeAPIServer, func(peer *v1alpha1.PeerEndpoint) string {
		identified := strings.HasPrefix(peer.Annotations[v1alpha1.GroupName+"/identity"], "apiserver-")
		return fmt.Sprintf("%s %v %d %s %q %t %s", peer.Name, peer.Spec.Addresses, peer.Spec.Ports[0].Port, peer.Spec.Version, peer.Spec.Hostname, identified, reason(peer))
	}, want...)
}

func (c *controlPlane) expectAllReady(t *testing.T) {
	t.Helper()
	c.server.Direct.Kubectl(t, "wait", "-n", "kube-system", "lbbinding/kube-apiserver", "--for=jsonpath={.status.backends.ready}=3", "--timeout=100s")
}

// startLoad sends 20 requests a second through the balancer. If persistent, they share one HTTP/2 connection.
// Otherwise each uses a new connection.
func (c *controlPlane) startLoad(t *testing.T, persistent bool, timeout time.Duration) *framework.Load {
	config, err := rest.TLSConfigFor(c.kubes[0].Config)
	framework.Must(t, err)
	transport := &http.Transport{TLSClientConfig: config, DisableKeepAlives: !persistent, ForceAttemptHTTP2: persistent}
	t.Cleanup(transport.CloseIdleConnections)
	return framework.StartLoad(t, 20, func(ctx context.Context) (string, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, balancerURL+"/api/v1/namespaces/default", nil)
		if err != nil {
			return "", err
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return "", err
		}
		defer response.Body.Close()
		if _, err := io.Copy(io.Discard, response.Body); err != nil || response.StatusCode != http.StatusOK || persistent != (response.ProtoMajor == 2) {
			return "", errors.Join(err, errors.New(response.Proto+" "+response.Status))
		}
		address := response.TLS.PeerCertificates[0].IPAddresses[0].String()
		if persistent {
			c.latest.Store(&address)
		}
		return address, nil
	})
}

// upgradeInTurn is the procedure in docs/control-plane.md.
func (c *controlPlane) upgradeInTurn(t *testing.T) {
	fresh, persistent := c.startLoad(t, false, 10*time.Second), c.startLoad(t, true, 10*time.Second)
	for _, kube := range c.kubes {
		c.server.Direct.Kubectl(t, "peering", "drain", "-n", "kube-system", peerName(kube))
		kube.Path = framework.Tool(t, "kube-apiserver", "1.34")
		kube.Restart(t)
		kube.WaitReady(t)
		c.server.Direct.Kubectl(t, "peering", "undrain", "-n", "kube-system", peerName(kube))
		c.expectAllReady(t)
	}
	for name, load := range map[string]*framework.Load{"new connections": fresh, "HTTP/2": persistent} {
		result := load.StopClean(t)
		t.Logf("rolling upgrade, %s: %d failed; answered by %v", name, len(result.Failures), result.Answers)
		if len(result.Answers) < 2 {
			t.Errorf("%s never changed server", name)
		}
	}
}

// freezeOne freezes the server that the persistent connection is on: the worst case.
func (c *controlPlane) freezeOne(t *testing.T) {
	fresh, persistent := c.startLoad(t, false, 2*time.Second), c.startLoad(t, true, 2*time.Second)
	c.latest.Store(nil)
	framework.Eventually(t, "an answer over HTTP/2", func() error {
		if c.latest.Load() == nil {
			return errors.New("there is none")
		}
		return nil
	})
	address := *c.latest.Load()
	victim := c.kubes[slices.IndexFunc(c.kubes, func(kube *framework.KubeAPIServer) bool { return kube.Address == address })]

	c.expectNotReadyInTime(t, victim, "frozen", victim.Freeze)
	framework.Within(t, 30*time.Second, "the healthCheck to move the connection", func() error {
		if *c.latest.Load() == address {
			return errors.New("it is still on the frozen server")
		}
		return nil
	})
	for name, load := range map[string]*framework.Load{"new connections": fresh, "HTTP/2": persistent} {
		result := load.Stop()
		t.Logf("one server frozen, %s: %d failed; answered by %v", name, len(result.Failures), result.Answers)
	}
	victim.Resume(t)
}

func (c *controlPlane) expectNotReadyInTime(t *testing.T, kube *framework.KubeAPIServer, how string, fault func(testing.TB)) {
	isReady := func(want bool) func() error {
		return func() error {
			peer, err := c.server.Direct.Peering.PeerEndpoints(metav1.NamespaceSystem).Get(t.Context(), peerName(kube), metav1.GetOptions{})
			if err == nil && (reason(peer) == v1alpha1.ReasonReady) != want {
				err = errors.New("it is " + reason(peer))
			}
			return err
		}
	}
	framework.Eventually(t, "a Ready server", isReady(true))
	began := time.Now()
	fault(t)
	framework.Within(t, 3*time.Second-time.Since(began), "a "+how+" server to be not Ready", isReady(false))
	t.Logf("a %s server was not Ready after %v", how, time.Since(began).Round(10*time.Millisecond))
}
