//go:build e2e

package mixedversion

import (
	"fmt"
	"go/build"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMixedVersionExampleServer(t *testing.T) {
	t.Parallel()
	source, err := build.ImportDir(filepath.Join(framework.Root(t), "examples", "mixed-version"), 0)
	framework.Must(t, err)
	if imports := strings.Join(source.Imports, " "); strings.Contains(imports, "/internal") {
		t.Errorf("the example imports an internal package: %s", imports)
	}

	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	framework.StartServer(t, framework.ServerOptions{Kube: kube, Etcd: kube.Etcd})
	ca := framework.NewCA(t, "example")
	serving, replica := ca.Issue(t, "serving", nil, "peer-apiserver.peer-system.svc"), ca.Issue(t, "replica", nil)
	start := func(name, versions string) (*framework.Process, int) {
		port := framework.FreePort()
		process := framework.Start(t, framework.Command{Name: name, Path: framework.Build(t, "./examples/mixed-version"), Args: []string{
			"--name=" + name, "--versions=" + versions, "--kubeconfig=" + kube.Kubeconfig,
			"--advertise-address=" + framework.Loopback, fmt.Sprint("--secure-port=", port),
			"--tls-cert-file=" + serving.CertFile, "--tls-private-key-file=" + serving.KeyFile,
			"--peer-ca-file=" + ca.File, "--proxy-client-cert-file=" + replica.CertFile, "--proxy-client-key-file=" + replica.KeyFile,
		}})
		process.Await(t, name+" to register", func() error {
			_, err := kube.Raw(t.Context(), apiPath+"/namespaces/default/peerendpoints/"+name)
			return err
		})
		return process, port
	}
	_, oldPort := start("old", "v1")
	newer, _ := start("new", "v1,v2")
	kube.Kubectl(t, "wait", "--for=condition=Ready", "peerendpoint/new")

	// Both APIServices lead to the replica that has only v1.
	const group = "example.peer-apiserver.io"
	for version, from := range map[string]string{"v1": "old", "v2": "new"} {
		kube.RegisterAPIService(t, framework.APIService{
			GroupVersion: schema.GroupVersion{Group: group, Version: version}, Address: framework.Loopback, Port: oldPort, CAFile: ca.File,
		})
		cold := framework.NewClient(t, kube.Config)
		wantText(t, cold.Kubectl(t, "get", "greetings."+version+"."+group, "hello", "-o", "jsonpath={.apiVersion} {.from} {.to}"), group+"/"+version+" "+from+" admin")
	}
	framework.Eventually(t, "the OpenAPI document of v2", func() error {
		_, err := framework.NewClient(t, kube.Config).TryKubectl(t, "", "explain", "greetings.from", "--api-version="+group+"/v2")
		return err
	})

	if code := newer.Stop(t); code != 0 {
		t.Errorf("exit code %d", code)
	}
	framework.Must(t, get(t, kube.Client, "/apis/"+group+"/v2/greetings/hello").is(http.StatusServiceUnavailable))
	// The host cluster requests this path to decide whether the APIService is Available.
	framework.Must(t, get(t, kube.Client, "/apis/"+group+"/v2").is(http.StatusOK))
}
