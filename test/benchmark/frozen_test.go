//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// kubeBalancer is where examples/manifests/kube-apiserver-balancer.yaml listens.
const kubeBalancer = "127.0.0.1:6443"

// exampleBinding balances over the kube-apiservers as the manual says.
func exampleBinding(t *testing.T, kubes []*framework.KubeAPIServer) {
	server := framework.StartServer(t, framework.ServerOptions{Kube: kubes[0], ProviderConfig: fmt.Sprintf(
		"providers: [{name: edge, haproxy: {stateDir: %q, binary: %q}}]", framework.HAProxyIn(t, framework.TempDir(t)), framework.Tool(t, "haproxy", ""))})
	server.Direct.Kubectl(t, "apply", "-f", filepath.Join(framework.Root(t), "examples/manifests/kube-apiserver-balancer.yaml"))
	server.Direct.Kubectl(t, "wait", "-n", "kube-system", "lbbinding/kube-apiserver", fmt.Sprint("--for=jsonpath={.status.backends.ready}=", len(kubes)), "--timeout=100s")
}

// staticKubeHAProxy is a hand-written configuration with the example's algorithm and check.
func staticKubeHAProxy(t *testing.T, kubes []*framework.KubeAPIServer) {
	config := `listen kube
  mode tcp
  bind ` + kubeBalancer + `
  balance leastconn
  timeout connect 1s
  timeout check 1s
  timeout client 1h
  timeout server 1h
  option httpchk GET /livez?exclude=etcd
  default-server check check-ssl verify none inter 1s fall 2 rise 1 on-marked-down shutdown-sessions
`
	for i, kube := range kubes {
		config += fmt.Sprintf("  server kube-%d %s\n", i, framework.HostPort(kube.Address, kube.Port))
	}
	haproxy := framework.Start(t, framework.Command{Path: framework.Tool(t, "haproxy", ""), Args: []string{"-db", "-f", framework.WriteFile(t, "haproxy.cfg", config)}})
	haproxy.Await(t, "HAProxy to listen", func() error { return framework.Dial(kubeBalancer) })
}

// frozenKube counts the requests that a client with one HTTP/2 connection fails when the
// kube-apiserver at the other end freezes. Its row is the mean of several freezes.
func frozenKube(startBalancer func(*testing.T, []*framework.KubeAPIServer)) func(*testing.T) figures {
	return func(t *testing.T) figures {
		const freezes, checkPeriod = 5, time.Second
		first := framework.StartKubeAPIServer(t, framework.KubeOptions{Address: framework.NewAddress(t)})
		second := framework.StartKubeAPIServer(t, framework.KubeOptions{Address: framework.NewAddress(t), Join: first})
		kubes := map[string]*framework.KubeAPIServer{first.Address: first, second.Address: second}
		startBalancer(t, []*framework.KubeAPIServer{first, second})

		tlsConfig, err := rest.TLSConfigFor(first.Config)
		framework.Must(t, err)
		transport := &http.Transport{TLSClientConfig: tlsConfig, ForceAttemptHTTP2: true}
		t.Cleanup(transport.CloseIdleConnections)
		var latest atomic.Pointer[framework.KubeAPIServer]
		request := func(ctx context.Context) (string, error) {
			address, err := askOverHTTP2(ctx, transport)
			if err == nil {
				latest.Store(kubes[address])
			}
			return address, err
		}
		framework.Eventually(t, "an answer", func() error { _, err := request(t.Context()); return err })

		failed, origin := 0, time.Now()
		for i := range freezes {
			load := framework.StartLoad(t, 20, request)
			// Let the last victim pass its checks again. The count depends on where in the check's
			// period the freeze falls, so spread the freezes evenly over it.
			time.Sleep(4*checkPeriod + checkPeriod*time.Duration(i)/freezes - time.Since(origin)%checkPeriod)
			victim := latest.Load()
			victim.Freeze(t)
			framework.Eventually(t, "the connection to move", func() error {
				if latest.Load() == victim {
					return errors.New("it is on the frozen server")
				}
				return nil
			})
			failed += len(load.Stop().Failures)
			victim.Resume(t)
		}
		return figures{"frozen-failures": float64(failed) / freezes}
	}
}

// askOverHTTP2 makes one request through the balancer, and returns the address of the server that answered.
func askOverHTTP2(ctx context.Context, transport http.RoundTripper) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+kubeBalancer+"/api/v1/namespaces/default", nil)
	if err != nil {
		return "", err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if _, err := io.Copy(io.Discard, response.Body); err != nil || response.StatusCode != http.StatusOK || response.ProtoMajor != 2 {
		return "", errors.Join(err, errors.New(response.Proto+" "+response.Status))
	}
	return response.TLS.PeerCertificates[0].IPAddresses[0].String(), nil
}
