//go:build e2e

package controlplane

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// balancerURL follows from examples/manifests/kube-apiserver-balancer.yaml.
const balancerURL = "https://127.0.0.1:6443"

type controlPlane struct {
	kubes  []*framework.KubeAPIServer
	server *framework.Server
}

func TestControlPlaneKubeAPIServers(t *testing.T) {
	t.Parallel()
	var c controlPlane
	for i, version := range []string{"1.34", "1.33", "1.33"} {
		options := framework.KubeOptions{Version: version, Address: framework.NewAddress(t), Hostname: fmt.Sprint("cp-", i)}
		if i > 0 {
			options.Join = c.kubes[0]
		}
		// The last has the gate off, so nothing ties its Lease to its address.
		if i < 2 {
			options.Flags = []string{"--feature-gates=UnknownVersionInteroperabilityProxy=true"}
		}
		c.kubes = append(c.kubes, framework.StartKubeAPIServer(t, options))
	}
	c.server = framework.StartServer(t, framework.ServerOptions{
		Kube:           c.kubes[0],
		ProviderConfig: "providers: [{name: edge, haproxy: {stateDir: " + framework.TempDir(t) + "}}]",
	})

	t.Run("AreListed", c.expectListed)
	c.server.Direct.Kubectl(t, "apply", "-f", example(t, "kube-apiserver-balancer.yaml"))
	c.expectBackends(t, "ready", 3)
	// Not subtests: the processes that these start must last to the end.
	c.upgradeInTurn(t)
	c.expectListed(t)
	c.freezeOne(t)
	c.expectNotReadyInTime(t, c.kubes[2], "killed", c.kubes[2].Kill)
}

func peerName(kube *framework.KubeAPIServer) string {
	return "kube-apiserver-" + strings.ReplaceAll(kube.Address, ".", "-")
}

func (c *controlPlane) expectListed(t *testing.T) {
	var want []string
	for i, kube := range c.kubes {
		// Asked of the program, so that the expectation does not come the same way as the answer.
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

func (c *controlPlane) expectBackends(t *testing.T, state string, count int) {
	t.Helper()
	c.server.Direct.Kubectl(t, "wait", "-n", "kube-system", "lbbinding/kube-apiserver", fmt.Sprintf("--for=jsonpath={.status.backends.%s}=%d", state, count), "--timeout=100s")
}

// startLoad sends 20 requests a second through the balancer: each on a new
// connection, or all on one of HTTP/2.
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
		return addressIn(response.TLS), nil
	})
}

// addressIn tells the servers apart by their certificates.
func addressIn(state *tls.ConnectionState) string {
	return state.PeerCertificates[0].IPAddresses[0].String()
}

// upgradeInTurn is the procedure in docs/control-plane.md.
func (c *controlPlane) upgradeInTurn(t *testing.T) {
	fresh, persistent := c.startLoad(t, false, 10*time.Second), c.startLoad(t, true, 10*time.Second)
	for _, kube := range c.kubes {
		c.server.Direct.Kubectl(t, "peering", "drain", "-n", "kube-system", peerName(kube), "--wait=false")
		c.expectBackends(t, "draining", 1)
		kube.Path = framework.Tool(t, "kube-apiserver", "1.34")
		kube.Restart(t)
		kube.WaitReady(t)
		c.server.Direct.Kubectl(t, "peering", "undrain", "-n", "kube-system", peerName(kube))
		c.expectBackends(t, "ready", 3)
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
	// With the others drained for a moment, that is the server which peer-apiserver itself talks to.
	others := []string{"patch", "-n", "kube-system", "peerendpoint", peerName(c.kubes[1]), peerName(c.kubes[2]), "--type=merge", "-p"}
	c.server.Direct.Kubectl(t, append(others, `{"spec": {"drain": true}}`)...)
	c.expectBackends(t, "draining", 2)
	persistent := c.startLoad(t, true, 2*time.Second)
	time.Sleep(time.Second)
	c.server.Direct.Kubectl(t, append(others, `{"spec": {"drain": false}}`)...)
	c.expectBackends(t, "ready", 3)
	fresh := c.startLoad(t, false, 2*time.Second)

	c.expectNotReadyInTime(t, c.kubes[0], "frozen", c.kubes[0].Freeze)
	time.Sleep(4 * time.Second)
	for name, load := range map[string]*framework.Load{"new connections": fresh, "HTTP/2": persistent} {
		result := load.Stop()
		t.Logf("one server frozen, %s: %d failed; answered by %v", name, len(result.Failures), result.Answers)
		if result.Succeeded == result.Answers[c.kubes[0].Address] {
			t.Errorf("%s never left the frozen server", name)
		}
	}
	c.kubes[0].Resume(t)
}

func (c *controlPlane) expectNotReadyInTime(t *testing.T, kube *framework.KubeAPIServer, how string, fault func(testing.TB)) {
	ready := func() bool {
		peer, err := c.server.Direct.Peering.PeerEndpoints(metav1.NamespaceSystem).Get(t.Context(), peerName(kube), metav1.GetOptions{})
		framework.Must(t, err)
		return reason(peer) == v1alpha1.ReasonReady
	}
	framework.Eventually(t, "a Ready server", func() error { return same([]string{fmt.Sprint(ready())}, "true") })
	began := time.Now()
	fault(t)
	framework.Within(t, 3*time.Second-time.Since(began), "a "+how+" server to be not Ready", func() error { return same([]string{fmt.Sprint(ready())}, "false") })
	t.Logf("a %s server was not Ready after %v", how, time.Since(began).Round(10*time.Millisecond))
}
