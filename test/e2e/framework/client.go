//go:build e2e

package framework

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// Client bundles the clients and the kubeconfig with which one user calls one API server.
type Client struct {
	// Config has no rate limit. Copy it before changing it.
	Config     *rest.Config
	Kubeconfig string
	Kube       kubernetes.Interface
	Clientset  clientset.Interface
	Peering    peering.PeeringV1alpha1Interface

	cacheDir string
}

// NewClient makes clients and a kubeconfig from config. Its kubectl starts with a cold cache.
func NewClient(t testing.TB, config *rest.Config) *Client {
	t.Helper()
	dir := TempDir(t)
	c := &Client{Config: rest.CopyConfig(config), Kubeconfig: filepath.Join(dir, "kubeconfig"), cacheDir: dir}
	c.Config.QPS = -1
	Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"e2e": {
			Server: config.Host, TLSServerName: config.ServerName,
			CertificateAuthority: config.CAFile, CertificateAuthorityData: config.CAData,
		}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{"e2e": {
			ClientCertificate: config.CertFile, ClientCertificateData: config.CertData,
			ClientKey: config.KeyFile, ClientKeyData: config.KeyData, Token: config.BearerToken,
		}},
		Contexts:       map[string]*clientcmdapi.Context{"e2e": {Cluster: "e2e", AuthInfo: "e2e"}},
		CurrentContext: "e2e",
	}, c.Kubeconfig))
	var err error
	c.Kube, err = kubernetes.NewForConfig(c.Config)
	Must(t, err)
	c.Clientset, err = clientset.NewForConfig(c.Config)
	Must(t, err)
	c.Peering = c.Clientset.PeeringV1alpha1()
	return c
}

// LoadConfig reads a kubeconfig file.
func LoadConfig(t testing.TB, kubeconfig string) *rest.Config {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	Must(t, err)
	return config
}

// Raw gets a path such as /metrics, with no retry.
func (c *Client) Raw(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	body, err := c.Kube.Discovery().RESTClient().Get().AbsPath(path).MaxRetries(0).DoRaw(ctx)
	return string(body), err
}

// KubectlCommand returns a kubectl command for Start. Plug-ins in bin/ are on its PATH.
func (c *Client) KubectlCommand(t testing.TB, args ...string) Command {
	t.Helper()
	return Command{Path: Tool(t, "kubectl", ""), Args: args, Env: []string{
		"KUBECONFIG=" + c.Kubeconfig,
		"KUBECACHEDIR=" + c.cacheDir,
		"KUBERC=off",
		"PATH=" + filepath.Join(Root(t), "bin") + ":" + os.Getenv("PATH"),
	}}
}

// TryKubectl runs kubectl with the given input and returns its stdout. The error includes its stderr.
func (c *Client) TryKubectl(t testing.TB, stdin string, args ...string) (string, error) {
	t.Helper()
	return Run(c.KubectlCommand(t, args...), stdin)
}

// Kubectl runs kubectl, which must succeed, and returns its stdout.
func (c *Client) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	out, err := c.TryKubectl(t, "", args...)
	Must(t, err)
	return out
}

// Apply runs kubectl apply on a manifest, which must succeed, and returns its stdout.
func (c *Client) Apply(t testing.TB, manifest string, args ...string) string {
	t.Helper()
	out, err := c.TryKubectl(t, manifest, append([]string{"apply", "-f", "-"}, args...)...)
	Must(t, err)
	return out
}

// Run runs a program until it exits, for at most Timeout, and returns its stdout. The error includes its
// stderr.
func Run(command Command, stdin string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command.Path, command.Args...)
	cmd.Env = append(os.Environ(), command.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	cmd.WaitDelay = 5 * time.Second
	if err := command.Host.Do(cmd.Run); err != nil {
		return stdout.String(), fmt.Errorf("%s %s: %w: %s", filepath.Base(command.Path), strings.Join(command.Args, " "), err, &stderr)
	}
	return stdout.String(), nil
}
