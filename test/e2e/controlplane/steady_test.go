//go:build e2e

package controlplane

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestControlPlaneSteadyHeartbeatsWriteNothingToTheHost(t *testing.T) {
	t.Parallel()
	// The oldest host, whose defaults are the likeliest to read back as differences.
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

	// Events follow the status, and the last is for the binding's turning Ready.
	framework.Eventually(t, "the Event", func() error {
		events, err := kube.Kube.CoreV1().Events("default").List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=web,reason=" + v1alpha1.ReasonReady})
		if err == nil && len(events.Items) == 0 {
			err = errors.New("there is none")
		}
		return err
	})
	var before []string
	framework.Eventually(t, "a quiet second", func() error {
		before = writes(t, kube, "peer-apiserver")
		time.Sleep(time.Second)
		return same(writes(t, kube, "peer-apiserver"), before...)
	})
	if !slices.Contains(before, "create endpointslices") {
		t.Fatalf("the audit log misses the server's writes: %q", before)
	}
	heartbeats := func() float64 {
		return server.Metric(t, "apiserver_request_total", `subresource="lease"`, `verb="POST"`)
	}
	first := heartbeats()
	time.Sleep(time.Minute)
	if made := writes(t, kube, "peer-apiserver")[len(before):]; len(made) > 0 {
		t.Errorf("the server wrote to the host: %q", made)
	}
	if count := heartbeats() - first; count < 50 {
		t.Errorf("the minute had only %v heartbeats", count)
	}
}
