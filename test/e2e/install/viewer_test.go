//go:build e2e

package install_test

import (
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestInstallAViewerScrapesAndReadsAsDocumented(t *testing.T) {
	t.Parallel()
	server, dir := framework.StartServer(t, framework.ServerOptions{}), framework.TempDir(t)
	local := localScrape(server, dir)
	shell(t, dir, local.Replace(codeBlock(t, "docs/security.md", "Viewers", "sh")))

	text := local.Replace(codeBlock(t, "docs/security.md", "Viewers", "yaml"))
	shell(t, dir, `"$PROMTOOL" check config `+framework.WriteFile(t, "prometheus.yaml", text), "PROMTOOL="+framework.Tool(t, "promtool", ""))
	var config struct {
		Jobs []struct {
			TLS struct {
				CA   string `json:"ca_file"`
				Cert string `json:"cert_file"`
				Key  string `json:"key_file"`
			} `json:"tls_config"`
		} `json:"scrape_configs"`
	}
	framework.Must(t, yaml.Unmarshal([]byte(text), &config))
	files := config.Jobs[0].TLS
	prometheus := framework.NewClient(t, &rest.Config{Host: server.URL(), TLSClientConfig: rest.TLSClientConfig{CAFile: files.CA, CertFile: files.Cert, KeyFile: files.Key}})
	metrics, err := prometheus.Raw(t.Context(), "/metrics")
	framework.Must(t, err)
	wantText(t, metrics, "peer_apiserver_leader")

	alice := framework.NewClient(t, framework.LoadConfig(t, filepath.Join(dir, "alice.kubeconfig")))
	_, err = server.Peering.PeerEndpoints("default").Create(t.Context(), framework.StartBackend(t, "web-1", framework.Loopback).Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = server.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	alice.Kubectl(t, "wait", "--for=condition=Ready", "lbbinding/web")
	wantText(t, alice.Kubectl(t, "peering", "status"), "web-1")
}
