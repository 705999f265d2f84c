//go:build e2e

package skew

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestSkewAReleasedHostRefusesTheNewSettingsAndKeepsTCP(t *testing.T) {
	t.Parallel()
	host, backendPort, port := framework.NewBalancer(t, nil), framework.FreePort(), framework.FreePort()
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(host)})
	host.Program = released.program(t, "peer-balancer")
	host.Run(t, server, "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
	framework.StartDNSBackend(t, "a", nil, framework.Loopback, backendPort)

	const header = "apiVersion: peering.peer-apiserver.io/v1alpha1\nmetadata: {name: dns}\n"
	server.Apply(t, header+"kind: PeerEndpoint\nspec: {addresses: [127.0.0.1]}")
	apply := func(morePorts, moreFields string) {
		server.Apply(t, header+fmt.Sprintf("kind: LBBinding\nspec: {peerSelector: {}, ports: [{name: tcp, port: %d, targetPort: %d}, %s], %s}", port, backendPort, morePorts, moreFields))
	}
	awaitAnswer := func(network string) {
		t.Helper()
		framework.Eventually(t, "an answer by "+network, func() error {
			_, err := (*framework.Host)(nil).WhoAnswersAt(network, host.At(port))
			return err
		})
	}
	awaitRefusal := func(words string) {
		t.Helper()
		framework.Eventually(t, "the refusal "+words, func() error {
			return framework.HasText(server.Kubectl(t, "get", "lbbinding", "dns", "-o", `jsonpath={.status.conditions[?(@.type=="Accepted")].message}`), words)
		})
		awaitAnswer("tcp")
	}
	apply("", "")
	awaitAnswer("tcp")
	apply("", "backupSelector: {}")
	awaitRefusal(`"spec.backupSelector" is unknown`)
	apply("", "maxConnectionsPerBackend: 5")
	awaitRefusal(`"spec.maxConnectionsPerBackend" is unknown`)
	apply(fmt.Sprintf("{name: udp, port: %d, targetPort: %d, protocol: UDP}", port, backendPort), "")
	awaitRefusal("is UDP")

	current.restartBalancer(t, host)
	awaitAnswer("udp")

	t.Log("rolled back with no server, the host starts HAProxy on the TCP port alone")
	server.Stop(t)
	host.Stop(t)
	framework.Must(t, host.HAProxy.Signal(syscall.SIGKILL))
	host.Path = released.program(t, "peer-balancer")
	host.Start(t)
	awaitAnswer("tcp")
}
