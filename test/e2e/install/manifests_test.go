//go:build e2e

package install_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// builtIn leaves out the kinds of cert-manager and the Prometheus Operator.
func (m manifests) builtIn() manifests {
	return slices.DeleteFunc(slices.Clone(m), func(object *unstructured.Unstructured) bool {
		group := object.GroupVersionKind().Group
		return group == "cert-manager.io" || group == "monitoring.coreos.com"
	})
}

// ownKustomization writes a kustomization.yaml into a directory beside a copy of artifacts/, and returns the directory.
func ownKustomization(t *testing.T, text string) string {
	own := filepath.Join(framework.TempDir(t), "own")
	framework.Must(t, os.CopyFS(filepath.Join(own, "..", "artifacts"), os.DirFS(filepath.Join(framework.Root(t), "artifacts"))))
	framework.Must(t, os.Mkdir(own, 0o700))
	framework.Must(t, os.WriteFile(filepath.Join(own, "kustomization.yaml"), []byte(text), 0o600))
	return own
}

func TestInstallEveryOverlayAndTheChartAreAccepted(t *testing.T) {
	t.Parallel()
	kube, root := framework.StartKubeAPIServer(t, framework.KubeOptions{}), framework.Root(t)
	// The ResourceQuota would refuse every pod, because no quota controller runs here.
	kube.Apply(t, read(t, "artifacts/default/namespace.yaml"))
	kube.ServiceAccount(t, system, "peer-apiserver")

	own := kustomize(t, ownKustomization(t, codeBlock(t, installPage, "Install with kustomize", "yaml")))
	if image := find[appsv1.Deployment](t, own, "Deployment").Spec.Template.Spec.Containers[0].Image; image != "registry.example.com/peer-apiserver:v1" {
		t.Errorf("the manual's kustomization gives the image %s", image)
	}
	installs := []manifests{own, renderChart(t, "--values", everyValue)}
	dirs, err := filepath.Glob(filepath.Join(root, "artifacts", "overlays", "*"))
	framework.Must(t, err)
	for _, dir := range append(dirs, filepath.Join(root, "artifacts", "default")) {
		installs = append(installs, kustomize(t, dir))
	}

	for _, objects := range installs {
		kube.Apply(t, objects.builtIn().text(t), "--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors")

		// Pod Security is enforced only on pods.
		spec := find[appsv1.Deployment](t, objects, "Deployment").Spec.Template.Spec
		_, err := kube.Kube.CoreV1().Pods(system).Create(t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "server"}, Spec: spec},
			metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		framework.Must(t, err)
		for _, arg := range spec.Containers[0].Args {
			flag, _, _ := strings.Cut(arg, "=")
			wantText(t, read(t, "docs/flags.md"), " "+flag+" ")
		}
	}
}

func TestInstallDefaultFromApplyToUninstall(t *testing.T) {
	t.Parallel()
	c, root := startCluster(t), framework.Root(t)
	c.StartControllerManager(t, "namespace-controller", "garbage-collector-controller", "clusterrole-aggregation-controller", "persistentvolumeclaim-protection-controller")
	admin := "KUBECONFIG=" + c.Kubeconfig
	apply := "kubectl apply -k artifacts/default"
	shell(t, root, apply, admin)
	server := c.startPod(t, c.mountToken(t))
	c.publish(t, pod.servingCA, server)
	c.awaitOutput(t, "peer-apiserver", "get", "peerendpoints", "-n", system)
	shell(t, root, commands(t, installPage, "3. Check that it answers"), admin)
	c.awaitOutput(t, c.Address+`.*True +Ready +v1\.`, "get", "peerendpoints", "-n", "kube-system")

	// Applying again must undo nothing that the server has written.
	shell(t, root, apply, admin)
	if len(c.secret(t, "peer-apiserver-ca")) == 0 {
		t.Error("applying again emptied the Secret")
	}

	t.Log("the examples")
	for _, address := range []string{"192.0.2.11", "192.0.2.12", "192.0.2.13"} {
		framework.AddAddress(t, address)
		listen(t, framework.HostPort(address, 5432))
	}
	examples := framework.Start(t, c.KubectlCommand(t, "apply", "-f", filepath.Join(root, "examples", "manifests")))
	// Some examples are for providers that this server lacks. They may cause no other warning.
	if code, log := examples.Wait(t), examples.Log(); code != 0 || strings.Count(log, "Warning: ") != strings.Count(log, "Warning: this spec will be refused") {
		t.Fatalf("applying the examples exited with %d:\n%s", code, log)
	}
	// primary-replicas.yaml leaves the roles to the operator.
	c.Kubectl(t, "label", "peerendpoint", "db-1", "role=primary")
	c.Kubectl(t, "label", "peerendpoint", "db-2", "db-3", "role=replica")
	c.Kubectl(t, "wait", "--for=condition=Ready", "lbbinding/db-primary", "lbbinding/db-replicas")
	c.awaitOutput(t, `db-replicas.*192.0.2.12,192.0.2.13`, "get", "endpointslices")
	c.awaitOutput(t, `Ready +lbbinding/db-primary`, "get", "events")
	c.Apply(t, `{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.21"}]}}`)
	c.Apply(t, `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "LBBinding", "metadata": {"name": "nodes"}, "spec": {"nodeSelector": {}, "ports": [{"port": 80}]}}`)
	c.awaitOutput(t, `nodes.*192.0.2.21`, "get", "endpointslices")

	t.Log("the roles")
	c.checkRoles(t)
	c.checkMonitoring(t, server)

	t.Log("backup, wipe, restore")
	list := []string{"get", "peerendpoints,lbbindings,services", "-o", "jsonpath={range .items[*]}{.metadata.name}={.metadata.uid} {end}"}
	before := c.Kubectl(t, list...)
	manual := strings.ReplaceAll(codeBlock(t, "docs/backup.md", "Reference", "sh"), "/var/lib/peer-apiserver", server.dataDir)
	backup, restore, _ := strings.Cut(manual, "\n")
	work, path := framework.TempDir(t), "PATH="+filepath.Join(root, "bin")
	shell(t, work, backup, path)
	server.Stop(t)
	framework.Must(t, os.RemoveAll(server.dataDir))
	shell(t, work, restore, path)
	server.Start(t)
	c.awaitOutput(t, "^"+before+"$", list...)
	c.Kubectl(t, "label", "peerendpoint/db-3", "role=spare", "--overwrite")
	c.awaitOutput(t, `db-replicas.* 192.0.2.12 `, "get", "endpointslices")
	if after := c.Kubectl(t, list...); after != before {
		t.Errorf("before the restore: %s\nafter: %s", before, after)
	}

	t.Log("replacing a CA")
	shell(t, work, codeBlock(t, "docs/security.md", "Replace a CA", "sh"), admin)
	server.Restart(t)
	c.awaitOutput(t, "^"+before+"$", list...)
	shell(t, work, "cmp ca.crt "+filepath.Join(server.dataDir, "pki", "peer-ca.crt"))
	c.checkNothingForbidden(t)

	t.Log("uninstall")
	shell(t, root, commands(t, installPage, "1. Remove the balancers")+commands(t, installPage, "With kustomize"), admin)
	server.Kill(t)
	if left := c.Kubectl(t, "get", "services,endpointslices", "-A", "-o", "name"); strings.Count(left, "\n") != strings.Count(left, "/kubernetes\n") {
		t.Errorf("left behind:\n%s", left)
	}
	c.CreateNamespace(t, "afterwards")
	c.Kubectl(t, "delete", "namespace", "afterwards", "--timeout=60s")
}

func (c cluster) checkRoles(t *testing.T) {
	for user, role := range map[string]string{"editor": "edit", "operator": "peer-apiserver:operator", "agent": "peer-apiserver:agent"} {
		c.Kubectl(t, "create", "rolebinding", user, "--clusterrole", role, "--user", user)
	}
	editor, operator, agent := c.User(t, "editor"), c.User(t, "operator"), c.User(t, "agent")
	framework.Eventually(t, "edit to include reading", func() error {
		_, err := editor.TryKubectl(t, "", "get", "peering")
		return err
	})
	for _, user := range []*framework.Client{editor, agent} {
		if _, err := user.TryKubectl(t, "", "delete", "lbbinding", "nodes"); err == nil || !strings.Contains(err.Error(), "Forbidden") {
			t.Errorf("deleting a binding: %v", err)
		}
	}
	if _, err := editor.TryKubectl(t, "", "label", "peerendpoint", "db-1", "a=b"); err == nil || !strings.Contains(err.Error(), "Forbidden") {
		t.Errorf("the edit role writing a peer: %v", err)
	}

	backend := framework.StartBackend(t, "web-1", framework.NewAddress(t))
	process := framework.Start(t, framework.Command{Path: framework.Binary(t, "peer-agent"), Args: []string{
		"--kubeconfig=" + agent.Kubeconfig, "--name=web-1", "--labels=app=web", "--address=" + backend.Address, fmt.Sprint("--port=http=", backend.Port),
	}})
	c.Kubectl(t, "wait", "--for=condition=Ready", "lbbinding/web")
	operator.Kubectl(t, "patch", "lbbinding", "web", "--type=merge", "--patch", `{"spec":{"drainTimeoutSeconds":0}}`)
	operator.Kubectl(t, "peering", "status")
	operator.Kubectl(t, "peering", "drain", "web-1", "--force")
	process.Stop(t)
}

// startTLSEtcd makes the Secret that the ha component asks for.
func (c cluster) startTLSEtcd(t *testing.T) {
	ca := framework.NewCA(t, "etcd")
	pair := ca.Issue(t, "etcd", nil, framework.Loopback)
	etcd, url := framework.StartEtcd(t).Members[0], "https://"+framework.HostPort(framework.Loopback, framework.FreePort())
	etcd.SetFlags("--listen-client-urls="+etcd.ClientURL+","+url, "--client-cert-auth=true",
		"--trusted-ca-file="+ca.File, "--cert-file="+pair.CertFile, "--key-file="+pair.KeyFile)
	etcd.Restart(t)
	etcd.WaitReady(t)
	c.Kubectl(t, "-n", system, "create", "secret", "generic", "peer-apiserver-etcd", "--from-literal=servers="+url,
		"--from-file=ca.crt="+ca.File, "--from-file=tls.crt="+pair.CertFile, "--from-file=tls.key="+pair.KeyFile)
}

func TestInstallReplicasAgreeOnACAAndRotateUnderLoad(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	c.Kubectl(t, "apply", "-k", filepath.Join(framework.Root(t), "artifacts", "overlays", "ha"))
	c.startTLSEtcd(t)
	kubeconfig := c.asServer(t)
	var pods []pod
	for range 3 {
		pods = append(pods, c.startPod(t, nil, kubeconfig, "--certificate-lifetime=9s"))
	}
	c.publish(t, pod.servingCA, pods...)
	c.awaitOutput(t, `(?s)(True +Ready.*){3}`, "get", "peerendpoints", "-n", system)

	// One CA must verify every replica, on new connections, until each has outlived its first certificate.
	roots, err := certutil.NewPoolFromBytes(c.secret(t, "peer-apiserver-ca")["serving-ca.crt"])
	framework.Must(t, err)
	throughHost := framework.StartLoad(t, 20, func(ctx context.Context) (string, error) {
		_, err := c.Peering.PeerEndpoints(system).List(ctx, metav1.ListOptions{})
		return "listed", err
	})
	serials := sets.New[string]()
	framework.Eventually(t, "four renewals on each replica", func() error {
		for _, p := range pods {
			conn, err := tls.Dial("tcp", framework.HostPort(p.address, 8443), &tls.Config{RootCAs: roots, ServerName: "peer-apiserver.peer-system.svc"})
			framework.Must(t, err)
			serials.Insert(conn.ConnectionState().PeerCertificates[0].SerialNumber.String())
			_ = conn.Close()
		}
		if len(serials) < 5*len(pods) {
			return fmt.Errorf("%d certificates seen", len(serials))
		}
		return nil
	})
	throughHost.StopClean(t)

	t.Log("the host cluster's front-proxy CA changes")
	ca := framework.NewCA(t, "front-proxy-2")
	pair := ca.Issue(t, "front-proxy-client", nil)
	c.SetFlags("--requestheader-client-ca-file="+ca.File, "--proxy-client-cert-file="+pair.CertFile, "--proxy-client-key-file="+pair.KeyFile)
	c.Restart(t)
	c.WaitReady(t)
	c.awaitOutput(t, `(?s)(True +Ready.*){3}`, "get", "peerendpoints", "-n", system)
	for _, p := range pods {
		if !p.Running() {
			t.Errorf("%s stopped", p.Name)
		}
	}
}

func TestInstallWithACertificateFromElsewhere(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	c.Apply(t, kustomize(t, filepath.Join(framework.Root(t), "artifacts", "overlays", "cert-manager")).builtIn().text(t))
	// Do what cert-manager would: issue the certificate and inject the CA.
	ca := framework.NewCA(t, "cert-manager")
	pair := ca.Issue(t, "server", nil, "peer-apiserver.peer-system.svc")
	c.Kubectl(t, "-n", system, "create", "secret", "generic", "peer-apiserver-tls",
		"--from-file=ca.crt="+ca.File, "--from-file=tls.crt="+pair.CertFile, "--from-file=tls.key="+pair.KeyFile)
	shell(t, "/", `kubectl patch apiservice v1alpha1.peering.peer-apiserver.io -p "{\"spec\":{\"caBundle\":\"$(base64 -w0 "$CA")\"}}"`,
		"KUBECONFIG="+c.Kubeconfig, "CA="+ca.File)

	server := c.startPod(t, nil, c.asServer(t))
	c.publish(t, func(pod) string { return ca.File }, server)
	c.awaitOutput(t, "True +Ready", "get", "peerendpoints", "-n", system)

	const base = "resources: [../artifacts/default]\n"
	c.checkScraped(t, server, map[string]manifests{
		"helm":               renderChart(t, "--set=certManager.enabled=true,monitoring.enabled=true"),
		"cert-manager-first": kustomize(t, ownKustomization(t, base+"components: [../artifacts/components/cert-manager, ../artifacts/components/monitoring]")),
		"monitoring-first":   kustomize(t, ownKustomization(t, base+"components: [../artifacts/components/monitoring, ../artifacts/components/cert-manager]")),
		// The previous release told users to make this change themselves.
		"patched": kustomize(t, ownKustomization(t, `
resources: [../artifacts/overlays/cert-manager]
components: [../artifacts/components/monitoring]
patches:
- target: {kind: ServiceMonitor}
  patch: |
    - {op: replace, path: /spec/endpoints/0/tlsConfig/ca/secret, value: {name: peer-apiserver-tls, key: ca.crt}}`)),
	})
}
