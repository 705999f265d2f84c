//go:build e2e

package controlplane

import (
	"fmt"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestProxiedServicesSetIPModeAndWarnOfMissingNodePorts(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	start := func(t *testing.T, class, config string) *framework.Server {
		return framework.StartServer(t, framework.ServerOptions{Kube: kube, ProviderConfig: config, Flags: []string{"--load-balancer-class=" + class}})
	}
	t.Run("proxy", func(t *testing.T) {
		start(t, "proxy", "providers: [{name: edge, proxy: {}}]")
		expectProxiedServices(t, kube, "proxy")
	})
	t.Run("haproxy on a balancer host", func(t *testing.T) {
		host := framework.NewBalancer(t, nil)
		host.Run(t, start(t, "remote", framework.RemoteProvider(host)))
		expectProxiedServices(t, kube, "remote")
	})
}

func expectProxiedServices(t *testing.T, kube *framework.KubeAPIServer, class string) {
	for _, nodePorts := range []bool{true, false} {
		name := fmt.Sprintf("%s-%v", class, nodePorts)
		kube.Apply(t, fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: %s}
spec: {type: LoadBalancer, loadBalancerClass: %s, allocateLoadBalancerNodePorts: %v, ports: [{port: %d}]}`, name, class, nodePorts, framework.FreePort()))

		// The status and any warning are written before this event.
		kube.AwaitEvent(t, "Service", "default", name, "EnsuredLoadBalancer")
		if mode := kube.Kubectl(t, "get", "service", name, "-o", "jsonpath={.status.loadBalancer.ingress[*].ipMode}"); mode != "Proxy" {
			t.Errorf("%s has the ipMode %q", name, mode)
		}
		if events := kube.Events(t, "Service", "default", name); slices.Contains(events, "NoNodePort") == nodePorts {
			t.Errorf("%s has the events %v", name, events)
		}
	}
}
