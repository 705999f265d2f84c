//go:build e2e

package certificates

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// tlsFiles are a CA, and a certificate from it that is good for clients and for servers on loopback.
type tlsFiles struct {
	CAFile string
	framework.KeyPair
}

func newTLSFiles(t *testing.T) tlsFiles {
	ca := framework.NewCA(t, "CA")
	return tlsFiles{CAFile: ca.File, KeyPair: ca.Issue(t, "root", []string{"system:masters"}, framework.Loopback)}
}

// replaceWith overwrites each file by a rename, as a certificate manager does.
func (f tlsFiles) replaceWith(t *testing.T, next tlsFiles) {
	t.Helper()
	for path, source := range map[string]string{f.CAFile: next.CAFile, f.CertFile: next.CertFile, f.KeyFile: next.KeyFile} {
		framework.Must(t, os.WriteFile(path+".new", read(t, source), 0o600))
		framework.Must(t, os.Rename(path+".new", path))
	}
}

// awaitReady waits until the one peer that a selector matches is Ready, or is not.
func awaitReady(t *testing.T, server *framework.Server, selector string, want bool) {
	t.Helper()
	server.Await(t, fmt.Sprintf("Ready=%t for %s", want, selector), func() error {
		peers, err := server.Direct.Peering.PeerEndpoints("").List(t.Context(), metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		if len(peers.Items) != 1 || meta.IsStatusConditionTrue(peers.Items[0].Status.Conditions, v1alpha1.ConditionReady) != want {
			return fmt.Errorf("the peers are %+v", peers.Items)
		}
		return nil
	})
}

func TestReplacedProbeCertificatesAreFollowed(t *testing.T) {
	t.Parallel()
	var serviceTLS atomic.Pointer[tls.Config]
	serveWith := func(files tlsFiles) {
		pair, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
		framework.Must(t, err)
		cas, err := certutil.NewPool(files.CAFile)
		framework.Must(t, err)
		serviceTLS.Store(&tls.Config{Certificates: []tls.Certificate{pair}, ClientCAs: cas, ClientAuth: tls.RequireAndVerifyClientCert})
	}
	files, next := newTLSFiles(t), newTLSFiles(t)
	serveWith(files)
	service := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	service.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return serviceTLS.Load(), nil }}
	service.Config.ErrorLog = log.New(io.Discard, "", 0)
	service.StartTLS()
	t.Cleanup(service.Close)
	port := service.Listener.Addr().(*net.TCPAddr).Port

	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{
		"--probe-client-cert-file=" + files.CertFile, "--probe-client-key-file=" + files.KeyFile,
	}})
	backend := &framework.Backend{Name: "with-agent", Address: framework.Loopback, Port: port}
	backend.StartAgent(t, "with-agent", []*framework.Server{server}, "--probe=https",
		"--probe-ca-file="+files.CAFile, "--probe-cert-file="+files.CertFile, "--probe-key-file="+files.KeyFile)
	server.Apply(t, `
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: probed, labels: {app: probed}}
spec:
  addresses: [127.0.0.1]
  ports: [{name: https, port: `+strconv.Itoa(port)+`}]
  probe: {httpGet: {port: https, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 1}`)
	awaitBoth := func(ready bool) {
		t.Helper()
		awaitReady(t, server, "app=with-agent", ready)
		awaitReady(t, server, "app=probed", ready)
	}

	awaitBoth(true)
	serveWith(next)
	awaitBoth(false)
	files.replaceWith(t, next)
	awaitBoth(true)
}

func TestReplacedEtcdCertificatesAreFollowed(t *testing.T) {
	t.Parallel()
	files := newTLSFiles(t)
	clientURL := "https://" + framework.HostPort(framework.Loopback, framework.FreePort())
	peerURL := "http://" + framework.HostPort(framework.Loopback, framework.FreePort())
	etcd := framework.Start(t, framework.Command{Path: framework.Build(t, "./test/e2e/framework/etcd"), Args: []string{
		"--name=one", "--data-dir=" + framework.TempDir(t), "--log-level=warn",
		"--listen-client-urls=" + clientURL, "--advertise-client-urls=" + clientURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=one=" + peerURL,
		"--cert-file=" + files.CertFile, "--key-file=" + files.KeyFile, "--trusted-ca-file=" + files.CAFile, "--client-cert-auth",
	}})
	var flags []string
	for _, prefix := range []string{"--etcd-", "--discover-etcd-"} {
		flags = append(flags, prefix+"servers="+clientURL, prefix+"cafile="+files.CAFile, prefix+"certfile="+files.CertFile, prefix+"keyfile="+files.KeyFile)
	}
	server := framework.StartServer(t, framework.ServerOptions{Flags: flags})
	discovered := v1alpha1.LabelRole + "=" + v1alpha1.RoleEtcd
	awaitReady(t, server, discovered, true)

	files.replaceWith(t, newTLSFiles(t))
	etcd.Restart(t)

	// Only discovery brings the member's peer back, and only after it has reached etcd.
	server.Await(t, "a write to etcd", func() error {
		_, err := server.TryKubectl(t, "", "delete", "peerendpoints", "-A", "-l", discovered, "--wait=false", "--request-timeout=5s")
		return err
	})
	awaitReady(t, server, discovered, true)
	// A heartbeat and the election use other etcd clients than the objects do.
	framework.StartBackend(t, "web", framework.Loopback).StartAgent(t, "web", []*framework.Server{server})
	awaitReady(t, server, "app=web", true)
	server.WaitReady(t)
}

func TestAReplacedServingCertificateReachesTheKubeconfigs(t *testing.T) {
	t.Parallel()
	files := newTLSFiles(t)
	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{
		"--tls-cert-file=" + files.CertFile, "--tls-private-key-file=" + files.KeyFile,
	}})
	next := newTLSFiles(t)
	files.replaceWith(t, next)

	config := framework.LoadConfig(t, filepath.Join(server.DataDir, "admin.kubeconfig"))
	config.CAData = read(t, next.CAFile)
	server.Await(t, "the new certificate to be served", func() error { return reaches(t, config) })
	server.Await(t, "admin.kubeconfig to trust it", func() error {
		return reaches(t, framework.LoadConfig(t, filepath.Join(server.DataDir, "admin.kubeconfig")))
	})
	server.Await(t, "an issued kubeconfig to trust it", func() error {
		return reaches(t, framework.LoadConfig(t, server.Issue(t, "admin", "alice")))
	})
}

func TestAReplacedClientCAIsFollowed(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	files, next := newTLSFiles(t), newTLSFiles(t)
	// The test's own administrator has a certificate from the host cluster's CA.
	for _, file := range []string{files.CAFile, next.CAFile} {
		framework.Must(t, os.WriteFile(file, append(read(t, file), read(t, kube.CA.File)...), 0o600))
	}
	linked := newLinkedFiles(t, files)
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube, Flags: []string{"--client-ca-file=" + linked.CAFile}})
	clientOf := func(files tlsFiles) *rest.Config {
		return &rest.Config{Host: server.URL(), TLSClientConfig: rest.TLSClientConfig{
			CAFile: server.PKI("serving-ca.crt"), CertData: read(t, files.CertFile), KeyData: read(t, files.KeyFile),
		}}
	}
	oldClient, newClient := clientOf(files), clientOf(next)
	framework.Must(t, reaches(t, oldClient))
	expectError(t, "a client of a CA that is not trusted yet", reaches(t, newClient), "credentials")

	// The old file stays, so the file system gives no notice.
	linked.pointAt(t, next)
	server.Await(t, "the new CA to be trusted", func() error { return reaches(t, newClient) })
	server.Await(t, "the old CA to be refused", func() error { return mentions(fmt.Sprint(reaches(t, oldClient)), "credentials") })
}

// reaches makes a request that needs a known user, over a new connection.
func reaches(t *testing.T, config *rest.Config) error {
	config = rest.CopyConfig(config)
	config.Dial = (&net.Dialer{}).DialContext // This keeps client-go from sharing a transport.
	_, err := framework.NewClient(t, config).Raw(t.Context(), "/metrics")
	return err
}
