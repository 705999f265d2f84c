//go:build e2e

package controlplane

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestControlPlaneSteadyHeartbeatsWriteNothingToTheHostCluster(t *testing.T) {
	t.Parallel()
	// Use the oldest supported host cluster. Its defaults are the most likely to differ from what the provider
	// wrote.
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Version: "1.30", Address: framework.NewAddress(t), Audit: true})
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube, Flags: []string{"--resync-period=10s"}})
	var want []string
	for i := range 3 {
		name, address := fmt.Sprint("web-", i), framework.NewAddress(t)
		framework.Start(t, framework.Command{Name: name, Path: framework.Binary(t, "peer-agent"), Args: []string{
			"--kubeconfig=" + server.Issue(t, "peer", name, "--namespace=default", "--labels=app=web"),
			"--name=" + name, "--address=" + address, "--port=http=80", "--port=dns=53/udp", "--probe=none", "--lease-duration=9s",
		}})
		want = append(want, address+":80")
	}
	kube.Apply(t, `
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: web}
spec:
  peerSelector: {matchLabels: {app: web}}
  ports: [{name: http, port: 80}, {name: dns, port: 53, protocol: UDP}]`)
	expectPublished(t, kube, "default", "web", want...)
	kube.Kubectl(t, "wait", "--for=jsonpath={.status.backends.ready}=3", "lbbinding/web")
	expectDiscovered(t, server, v1alpha1.RoleKubeAPIServer, func(peer *v1alpha1.PeerEndpoint) string {
		return peer.Spec.Hostname + " " + reason(peer)
	}, kube.Hostname+" Ready")

	// Events are written after the status. The last one says that the binding is Ready.
	kube.AwaitEvent(t, "LBBinding", "default", "web", v1alpha1.ReasonReady)
	var before []string
	framework.Eventually(t, "a quiet second", func() error {
		before = writes(t, kube, "peer-apiserver")
		time.Sleep(time.Second)
		return same(writes(t, kube, "peer-apiserver"), before...)
	})
	if !slices.Contains(before, "create endpointslices") {
		t.Fatalf("the audit log misses the server's writes: %q", before)
	}
	first := server.Heartbeats(t)
	time.Sleep(time.Minute)
	if made := writes(t, kube, "peer-apiserver")[len(before):]; len(made) > 0 {
		t.Errorf("the server wrote to the host: %q", made)
	}
	if count := server.Heartbeats(t) - first; count < 50 {
		t.Errorf("the minute had only %v heartbeats", count)
	}
}
