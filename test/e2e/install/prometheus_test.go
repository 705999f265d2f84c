//go:build e2e

package install_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	prometheusPage = "docs/prometheus.md"
	targetsPath    = "/apis/peering.peer-apiserver.io/v1alpha1/namespaces/prod/lbbindings/db/targets"
)

// localScrape points the manual's scrape examples at server, with Prometheus's files in dir.
func localScrape(server *framework.Server, dir string) *strings.Replacer {
	return strings.NewReplacer(
		"peer-apiserver issue", server.Path+" issue --data-dir "+server.DataDir,
		"/etc/prometheus", dir,
		"192.0.2.1:8443", framework.HostPort(server.Address, server.Port),
	)
}

// startExporter serves the metric exporter_info at the page's port, on a new address, which it returns.
func startExporter(t *testing.T, name string) (address string) {
	address = framework.NewAddress(t)
	listener, err := net.Listen("tcp", framework.HostPort(address, 9187))
	framework.Must(t, err)
	exporter := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `exporter_info{exporter="`+name+`"} 1`+"\n")
	})}}
	exporter.Start()
	t.Cleanup(exporter.Close)
	return address
}

// applyExample applies the page's manifest, with the peer under this name and with an exporter. It returns the peer's address.
func applyExample(t *testing.T, client *framework.Client, name string) string {
	address := startExporter(t, name)
	client.Apply(t, strings.NewReplacer("db-1", name, "192.0.2.11", address).Replace(codeBlock(t, prometheusPage, "1. Name the exporter's port", "yaml")))
	return address
}

type prometheus struct {
	*framework.Process
	url string
}

// startPrometheus adds nothing to the jobs but a short scrape interval.
func startPrometheus(t *testing.T, jobs string) prometheus {
	address := framework.HostPort(framework.Loopback, framework.FreePort())
	return prometheus{url: "http://" + address, Process: framework.Start(t, framework.Command{Path: framework.Tool(t, "prometheus", ""), Args: []string{
		"--config.file=" + framework.WriteFile(t, "prometheus.yaml", "global: {scrape_interval: 1s}\n"+jobs),
		"--storage.tsdb.path=" + framework.TempDir(t), "--web.listen-address=" + address,
	}})}
}

func getJSON[T any](url string) (value T, err error) {
	body, err := framework.Get(nil, url)
	if err == nil {
		err = json.Unmarshal([]byte(body), &value)
	}
	return value, err
}

func sameItems(got, want []string) error {
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(strings.Compare)); diff != "" {
		return errors.New(diff)
	}
	return nil
}

// awaitTargets waits for exactly these targets, each as "INSTANCE HEALTH ready=READY".
func (p prometheus) awaitTargets(t *testing.T, want ...string) {
	t.Helper()
	type target struct {
		Labels, DiscoveredLabels map[string]string
		Health                   string
	}
	p.Await(t, fmt.Sprint("the targets ", want), func() error {
		answer, err := getJSON[struct {
			Data struct{ ActiveTargets []target }
		}](p.url + "/api/v1/targets")
		var got []string
		for _, target := range answer.Data.ActiveTargets {
			got = append(got, fmt.Sprintf("%s %s ready=%s", target.Labels["instance"], target.Health, target.DiscoveredLabels["__meta_peer_ready"]))
		}
		return errors.Join(err, sameItems(got, want))
	})
}

// awaitScraped waits for the series of the peer's own exporter, with the labels that the page's rules give it.
func (p prometheus) awaitScraped(t *testing.T, name string) {
	t.Helper()
	query := fmt.Sprintf(`exporter_info{job="db", zone="zone-a", instance=%q, exporter=%[1]q}`, name)
	p.Await(t, query, func() error {
		body, err := framework.Get(nil, p.url+"/api/v1/query?query="+url.QueryEscape(query))
		return errors.Join(err, framework.HasText(body, `"__name__":"exporter_info"`))
	})
}

// wantDocumentedTargets runs the page's kubectl command, and compares its output with the page's.
func wantDocumentedTargets(t *testing.T, client *framework.Client, address string) {
	t.Helper()
	const heading = "2. Look at the targets"
	type group struct {
		Targets []string
		Labels  map[string]string
	}
	var want []group
	framework.Must(t, json.Unmarshal([]byte(strings.ReplaceAll(codeBlock(t, prometheusPage, heading, "json"), "192.0.2.11", address)), &want))
	command := script(t, framework.TempDir(t), codeBlock(t, prometheusPage, heading, "sh"), "KUBECONFIG="+client.Kubeconfig)
	framework.Eventually(t, "the page's targets", func() error {
		printed, err := framework.Run(command, "")
		if err != nil {
			return err
		}
		var got []group
		framework.Must(t, json.Unmarshal([]byte(printed), &got))
		if diff := cmp.Diff(want, got); diff != "" {
			return errors.New(diff)
		}
		return nil
	})
}

func TestInstallPrometheusFollowsABindingsPeers(t *testing.T) {
	t.Parallel()
	server, dir := framework.StartServer(t, framework.ServerOptions{}), framework.TempDir(t)
	local := localScrape(server, dir)
	wantDocumentedTargets(t, server.Client, applyExample(t, server.Client, "db-1"))
	shell(t, dir, local.Replace(codeBlock(t, prometheusPage, "3. Issue a credential", "sh")))
	p := startPrometheus(t, local.Replace(codeBlock(t, prometheusPage, "4. Configure Prometheus", "yaml")))
	p.awaitScraped(t, "db-1")

	applyExample(t, server.Client, "db-2")
	p.awaitTargets(t, "db-1 up ready=true", "db-2 up ready=true")
	p.awaitScraped(t, "db-2")

	// A peer that has a lease is not Ready without a heartbeat.
	server.Kubectl(t, "patch", "peerendpoint", "db-2", "-n", "prod", "--type=merge", "-p", `{"spec": {"lease": {}}}`)
	p.awaitTargets(t, "db-1 up ready=true", "db-2 up ready=false")

	server.Kubectl(t, "delete", "peerendpoint", "db-2", "-n", "prod")
	p.awaitTargets(t, "db-1 up ready=true")
}

func TestInstallPrometheusAsksTheHostCluster(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	framework.StartServer(t, framework.ServerOptions{Kube: kube, Etcd: kube.Etcd})
	kube.CreateNamespace(t, "prod")
	kube.CreateNamespace(t, "monitoring")
	kube.Apply(t, read(t, "artifacts/default/user-roles.yaml"))
	address := applyExample(t, kube.Client, "db-1")

	account := kube.ServiceAccount(t, "monitoring", "prometheus")
	shell(t, framework.TempDir(t), codeBlock(t, prometheusPage, "In a cluster", "sh"), "KUBECONFIG="+kube.Kubeconfig)
	kube.Kubectl(t, "create", "rolebinding", "agent", "-n", "prod", "--clusterrole=peer-apiserver:agent", "--user=agent")
	kube.Kubectl(t, "create", "rolebinding", "neighbour", "-n", "monitoring", "--clusterrole=peer-apiserver:viewer", "--user=neighbour")

	const mount = "/var/run/secrets/kubernetes.io/serviceaccount/"
	p := startPrometheus(t, strings.NewReplacer(
		"kubernetes.default.svc", framework.HostPort(kube.Address, kube.Port),
		mount+"token", framework.WriteFile(t, "token", account.Config.BearerToken),
		mount+"ca.crt", kube.CA.File,
	).Replace(codeBlock(t, prometheusPage, "In a cluster", "yaml")))

	for _, user := range []string{"agent", "neighbour"} {
		_, err := kube.User(t, user).TryKubectl(t, "", "get", "--raw", targetsPath)
		wantText(t, fmt.Sprint(err), "Forbidden")
	}
	wantDocumentedTargets(t, account, address)
	p.awaitScraped(t, "db-1")
}
