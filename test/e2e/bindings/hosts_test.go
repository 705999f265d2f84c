//go:build e2e

package bindings

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAProxyHostAtItsConnectionLimitDegradesTheBinding(t *testing.T) {
	t.Parallel()
	balancer := framework.NewBalancer(t, nil)
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(balancer)})
	balancer.Run(t, server, "--provider=proxy")
	// 128 descriptors allow 16 connections.
	balancer.Path, balancer.Args = "prlimit", append([]string{"--nofile=128", balancer.Path}, balancer.Args...)
	balancer.Restart(t)

	backend, binding := framework.StartBackend(t, "a", framework.Loopback), framework.NewBinding("web", "web")
	_, err := server.Peering.PeerEndpoints("default").Create(t.Context(), backend.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = server.Peering.LBBindings("default").Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	address := balancer.At(int(binding.Spec.Ports[0].Port))
	framework.Eventually(t, "traffic", func() error { return framework.Reaches("http://"+address, "a") })

	for range 20 {
		client, err := net.Dial("tcp", address)
		framework.Must(t, err)
		t.Cleanup(func() { _ = client.Close() })
	}
	framework.Eventually(t, "Degraded", func() error {
		binding, err := server.Peering.LBBindings("default").Get(t.Context(), "web", metav1.GetOptions{})
		if err != nil {
			return err
		}
		degraded := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded)
		if degraded == nil || degraded.Status != metav1.ConditionTrue ||
			!strings.Contains(degraded.Message, balancer.URL()+": the proxy is turning clients away at its limit of 16 connections") {
			return fmt.Errorf("the condition is %+v", degraded)
		}
		return nil
	})
}
