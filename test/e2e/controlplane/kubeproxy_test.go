//go:build e2e

package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startKubeProxy returns a node that runs kube-proxy.
func startKubeProxy(t *testing.T, kube *framework.KubeAPIServer) *framework.Host {
	program := filepath.Join(filepath.Dir(kube.Path), "kube-proxy")
	if _, err := os.Stat(program); err != nil {
		t.Fatalf("%v; put kube-proxy beside kube-apiserver, or take that off PATH to have both fetched", err)
	}
	node := framework.NewHost(t)
	kube.Apply(t, "{apiVersion: v1, kind: Node, metadata: {name: node}}")
	kube.Kubectl(t, "patch", "node", "node", "--subresource=status", "-p", fmt.Sprintf(`{"status": {"addresses": [{"type": "InternalIP", "address": %q}]}}`, node.Address))
	framework.Start(t, framework.Command{
		Path: program, Host: node,
		Env: []string{"PATH=" + filepath.Dir(framework.Tool(t, "nft", "")) + ":" + os.Getenv("PATH")},
		Args: []string{
			"--kubeconfig=" + kube.Kubeconfig, "--hostname-override=node", "--proxy-mode=nftables",
			// These flags keep kube-proxy from changing kernel settings, some of which apply to the whole
			// machine.
			"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0", "--oom-score-adj=0",
		},
	})
	return node
}

// clientOn returns a client that connects from a node, and keeps its connection.
func clientOn(node *framework.Host) *http.Client {
	return &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = node.Do(func() (err error) {
				conn, err = net.DialTimeout(network, address, time.Second)
				return err
			})
			return conn, err
		},
	}}
}

// The binding has only one peer, because kube-proxy falls back to terminating endpoints only when none is
// ready.
func TestKubeProxySendsNoNewConnectionToAPeerThatLeaves(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Address: framework.NewAddress(t)})
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube})
	node := startKubeProxy(t, kube)

	peers, peer := server.Peering.PeerEndpoints("default"), framework.StartBackend(t, "a", framework.NewAddress(t)).Peer("web")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
	_, err := peers.Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
	binding := framework.NewBinding("web", "web")
	binding.Spec.Parameters = map[string]string{"clusterIP": "10.96.0.80"}
	_, err = server.Peering.LBBindings("default").Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	url := "http://" + framework.HostPort("10.96.0.80", int(binding.Spec.Ports[0].Port))

	report := func(state v1alpha1.LeaseState) {
		lease := &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "agent", State: state, TakeOver: true}}
		_, err := peers.CreateLease(t.Context(), "a", lease, metav1.CreateOptions{})
		framework.Must(t, err)
	}
	drain := func(drain bool) {
		kube.Kubectl(t, "patch", "peerendpoint", "a", "--type=merge", "-p", fmt.Sprintf(`{"spec": {"drain": %v}}`, drain))
	}
	for _, step := range []struct {
		name  string
		leave func()
	}{
		{"is drained", func() { drain(true) }},
		{"has released its lease", func() { report(v1alpha1.LeaseStateReleased) }},
	} {
		drain(false)
		report(v1alpha1.LeaseStateReady)
		connected := clientOn(node)
		framework.Eventually(t, "an answer through the cluster IP", func() error {
			_, err := framework.Get(connected, url)
			return err
		})

		step.leave()
		framework.Eventually(t, "a refusal, since the peer "+step.name, func() error {
			client := clientOn(node)
			defer client.CloseIdleConnections()
			if answer, err := framework.Get(client, url); !errors.Is(err, syscall.ECONNREFUSED) {
				return errors.Join(fmt.Errorf("a new connection got the answer %q", answer), err)
			}
			return nil
		})
		if _, err := framework.Get(connected, url); err != nil {
			t.Errorf("the open connection to a peer that %s was cut: %v", step.name, err)
		}
	}
}
