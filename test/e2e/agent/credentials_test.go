//go:build e2e

package agent

import (
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestPeerCertificateIsGoodOnlyForItsOwnPeer(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	f.startWrapped("a")
	f.startWrapped("b")
	f.expectAnswers(f.bind("web", ""), "a", "b")
	admin := framework.NewClient(t, framework.LoadConfig(t, f.server.Issue(t, "admin", "alice")))
	admin.Kubectl(t, "peering", "drain", "a")
	expectConfined(f)
}

func TestPeerCertificateWorksWhileTheHostClusterIsDown(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	f := newFixture(t, framework.ServerOptions{Kube: kube})
	f.bind("web", "")
	f.declare(&web{name: "b", port: 1}, "lease: {}")
	kube.Kill(t)

	a := f.startWrapped("a")
	f.expect("a", v1alpha1.ReasonReady)
	a.Kill(t)
	f.expect("a", v1alpha1.ReasonLeaseExpired)
	a.Start(t)
	f.expect("a", v1alpha1.ReasonReady)
	_, err := f.peers.Patch(t.Context(), "a", types.MergePatchType, []byte(`{"spec": {"drain": true}}`), metav1.PatchOptions{})
	framework.Must(t, err)
	expectConfined(f)
}

func TestAgentTakesItsNameOnlyFromAPeerCertificate(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	for want, kubeconfig := range map[string]string{
		"db-1":    f.server.Issue(t, "peer", "db-1", "--namespace=default"),
		"machine": f.server.Issue(t, "admin", "alice"),
	} {
		framework.Start(t, framework.Command{
			Path: framework.Binary(t, "peer-agent"), Hostname: "Machine", Args: []string{"--kubeconfig=" + kubeconfig, "--probe=none"},
		})
		f.expect(want, v1alpha1.ReasonReady)
	}
}

// expectConfined checks which requests peer a's certificate may make. It needs a drained peer a, a peer b and
// a binding web.
func expectConfined(f *fixture) {
	kubeconfig := f.server.Issue(f, "peer", "a", "--namespace=default", "--labels=app=web", "--address=127.0.0.1")
	client := framework.NewClient(f, framework.LoadConfig(f, kubeconfig)).Peering.RESTClient()
	const peer = `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "PeerEndpoint", "metadata": {"name": "c"}, "spec": {"addresses": ["127.0.0.1"]}}`
	const beat = `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "PeerLease", "spec": {"holder": "x", "takeOver": true}}`
	for _, test := range []struct {
		request, body string
		allowed       bool
	}{
		{"GET default/peerendpoints/a", "", true},
		{"GET default/peerendpoints/a/lease", "", true},
		{"PATCH default/peerendpoints/a", `{"spec": {"version": "2"}}`, true},

		{"PATCH default/peerendpoints/a", `{"spec": {"drain": null}}`, false},
		{"PATCH default/peerendpoints/a", `{"metadata": {"labels": {"app": "db"}}}`, false},
		{"PATCH default/peerendpoints/a", `{"metadata": {"labels": {"role": "primary"}}}`, false},
		{"PATCH default/peerendpoints/a", `{"metadata": {"labels": null}}`, false},
		{"PATCH default/peerendpoints/a", `{"spec": {"addresses": ["127.0.0.2"]}}`, false},
		{"PATCH default/peerendpoints/a/status", `{"status": {"lease": null}}`, false},
		{"DELETE default/peerendpoints/a", "", false},
		{"GET other/peerendpoints/a", "", false},

		{"GET default/peerendpoints", "", false},
		{"POST default/peerendpoints", peer, false},
		{"GET default/peerendpoints/b", "", false},
		{"PATCH default/peerendpoints/b", `{"spec": {"weight": 0}}`, false},
		{"POST default/peerendpoints/b/lease", beat, false},
		{"DELETE default/peerendpoints/b", "", false},

		{"GET default/lbbindings", "", false},
		{"POST default/lbbindings", "{}", false},
		{"PATCH default/lbbindings/web", `{"spec": {"drainTimeoutSeconds": 0}}`, false},
		{"DELETE default/lbbindings/web", "", false},
	} {
		verb, path, _ := strings.Cut(test.request, " ")
		request := client.Verb(verb).Suffix("namespaces", path).Body([]byte(test.body)).SetHeader("Content-Type", "application/json")
		if verb == "PATCH" {
			request.SetHeader("Content-Type", string(types.MergePatchType))
		}
		if err := request.Do(f.Context()).Error(); test.allowed && err != nil || !test.allowed && !apierrors.IsForbidden(err) {
			f.Errorf("%s %s: got error %v", test.request, test.body, err)
		}
	}
}
