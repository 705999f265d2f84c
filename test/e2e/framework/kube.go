//go:build e2e

package framework

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	"k8s.io/client-go/rest"
)

// KubeOptions describes a kube-apiserver. The zero value starts a new cluster on loopback, at the default
// version of hack/tool.sh.
type KubeOptions struct {
	// Version is a minor version, such as "1.30".
	Version string
	// Etcd defaults to a new one.
	Etcd *Etcd
	// Join adds this kube-apiserver to the given one's cluster, sharing its etcd and CAs.
	Join *KubeAPIServer
	// Address defaults to loopback. Any other address is published in the endpoints of default/kubernetes.
	Address string
	// Port defaults to a free one. The kube-apiservers of one cluster must all use the same port.
	Port int
	// Hostname is what kube-apiserver derives its identity Lease from. It defaults to a unique name.
	Hostname string
	// Audit logs every request's metadata for AuditLog.
	Audit bool
	// Flags, as --name=value, are added to the default flags and override those with the same name.
	Flags []string
}

// KubeAPIServer is a running kube-apiserver with RBAC and aggregation. Its Client
// is in system:masters.
type KubeAPIServer struct {
	*Process
	*Client
	Etcd    *Etcd
	Address string
	Port    int
	// CA signs the serving certificate and users' certificates. The serving certificate also covers loopback
	// and kubernetes.default.svc, so that clients can verify it through a balancer.
	CA *CA

	frontProxyCA      *CA
	serviceAccountKey string
	version           string
	auditFile         string
}

// StartKubeAPIServer starts a kube-apiserver and waits until it is ready.
func StartKubeAPIServer(t testing.TB, options KubeOptions) *KubeAPIServer {
	t.Helper()
	k := &KubeAPIServer{Etcd: options.Etcd, Address: cmp.Or(options.Address, Loopback), Port: options.Port, version: options.Version}
	if other := options.Join; other != nil {
		k.Etcd, k.CA, k.frontProxyCA, k.serviceAccountKey = other.Etcd, other.CA, other.frontProxyCA, other.serviceAccountKey
		if k.Address != other.Address {
			k.Port = cmp.Or(k.Port, other.Port)
		}
	} else {
		k.CA, k.frontProxyCA = NewCA(t, "kubernetes"), NewCA(t, "front-proxy")
		_, k.serviceAccountKey = newKey(t)
	}
	if k.Etcd == nil {
		k.Etcd = StartEtcd(t)
	}
	k.Port = cmp.Or(k.Port, FreePort())
	hostname := cmp.Or(options.Hostname, fmt.Sprintf("kube-%s-%d", strings.NewReplacer(".", "-", ":", "-").Replace(k.Address), k.Port))

	command := Command{Name: hostname, Hostname: hostname, Path: Tool(t, "kube-apiserver", options.Version), Args: k.flags(t)}
	if options.Audit {
		k.auditFile = filepath.Join(TempDir(t), "audit.log")
		command.SetFlags("--audit-log-path="+k.auditFile, "--audit-policy-file="+WriteFile(t, "policy.yaml", AuditPolicy))
	}
	command.SetFlags(options.Flags...)
	k.Process = Start(t, command)
	k.Client = k.User(t, "admin", "system:masters")
	k.WaitReady(t)
	return k
}

func (k *KubeAPIServer) flags(t testing.TB) []string {
	t.Helper()
	serving := k.CA.Issue(t, "kube-apiserver", nil, k.Address, Loopback, "localhost", "kubernetes", "kubernetes.default.svc")
	frontProxy := k.frontProxyCA.Issue(t, "front-proxy-client", nil)
	flags := []string{
		"--etcd-servers=" + strings.Join(k.Etcd.URLs(), ","),
		"--bind-address=" + k.Address,
		"--advertise-address=" + k.Address,
		"--secure-port=" + strconv.Itoa(k.Port),
		"--tls-cert-file=" + serving.CertFile,
		"--tls-private-key-file=" + serving.KeyFile,
		"--client-ca-file=" + k.CA.File,
		"--authorization-mode=RBAC",
		"--service-cluster-ip-range=10.96.0.0/16",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + k.serviceAccountKey,
		"--service-account-signing-key-file=" + k.serviceAccountKey,
		"--requestheader-client-ca-file=" + k.frontProxyCA.File,
		"--requestheader-allowed-names=front-proxy-client",
		"--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--proxy-client-cert-file=" + frontProxy.CertFile,
		"--proxy-client-key-file=" + frontProxy.KeyFile,
		// Without this, open watches delay a shutdown for a minute.
		"--shutdown-watch-termination-grace-period=2s",
	}
	if k.Address == Loopback {
		flags = append(flags, "--endpoint-reconciler-type=none")
	}
	return flags
}

// WaitReady waits for /readyz, and for the namespace and ConfigMap that kube-apiserver creates just
// afterwards.
func (k *KubeAPIServer) WaitReady(t testing.TB) {
	t.Helper()
	for _, path := range []string{
		"/readyz",
		"/api/v1/namespaces/default",
		"/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication",
	} {
		k.Await(t, path+" of "+k.Name, func() error {
			_, err := k.Raw(t.Context(), path)
			return err
		})
	}
}

// User returns a client with a certificate for this user.
func (k *KubeAPIServer) User(t testing.TB, name string, groups ...string) *Client {
	t.Helper()
	pair := k.CA.Issue(t, name, groups)
	return NewClient(t, &rest.Config{
		Host:            "https://" + HostPort(k.Address, k.Port),
		TLSClientConfig: rest.TLSClientConfig{CAFile: k.CA.File, CertFile: pair.CertFile, KeyFile: pair.KeyFile},
	})
}

// ServiceAccount returns a client with a token of this account, which it creates if need be.
func (k *KubeAPIServer) ServiceAccount(t testing.TB, namespace, name string) *Client {
	t.Helper()
	accounts := k.Kube.CoreV1().ServiceAccounts(namespace)
	_, err := accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	Must(t, ignoreExists(err))
	token, err := accounts.CreateToken(t.Context(), name, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	Must(t, err)
	config := rest.AnonymousClientConfig(k.Config)
	config.BearerToken = token.Status.Token
	return NewClient(t, config)
}

// CreateNamespace creates a namespace unless it exists.
func (k *KubeAPIServer) CreateNamespace(t testing.TB, name string) {
	t.Helper()
	_, err := k.Kube.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	Must(t, ignoreExists(err))
}

// AuditLog returns the events logged so far by a server started with Audit.
func (k *KubeAPIServer) AuditLog(t testing.TB) []auditv1.Event {
	t.Helper()
	return ReadAuditLog(t, k.auditFile)
}

// StartControllerManager runs kube-controller-manager, of the server's version,
// with the named controllers: by default the namespace controller and the garbage collector.
func (k *KubeAPIServer) StartControllerManager(t testing.TB, controllers ...string) *Process {
	t.Helper()
	if len(controllers) == 0 {
		controllers = []string{"namespace", "garbagecollector"}
	}
	return Start(t, Command{Path: Tool(t, "kube-controller-manager", k.version), Args: []string{
		"--kubeconfig=" + k.Kubeconfig,
		"--controllers=" + strings.Join(controllers, ","),
		"--leader-elect=false",
		"--secure-port=0",
	}})
}

func ignoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func readFile(t testing.TB, file string) []byte {
	t.Helper()
	data, err := os.ReadFile(file)
	Must(t, err)
	return data
}
