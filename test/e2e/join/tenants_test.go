//go:build e2e

package join_test

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func lbProviderManifest(name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: peering.peer-apiserver.io/v1alpha1, kind: LBProvider, metadata: {name: %s}, spec: {%s}}\n", name, spec)
}

func TestJoinOpensProvidersToTenantsAndServices(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Audit: true})
	kube.CreateNamespace(t, systemNamespace)
	for _, file := range []string{"server-rbac.yaml", "user-roles.yaml"} {
		kube.Kubectl(t, "apply", "-f", filepath.Join(framework.Root(t), "artifacts", "default", file))
	}
	s := startSite(t, 1, framework.ServerOptions{Kube: kube, Flags: []string{
		"--kubeconfig=" + kube.ServiceAccount(t, systemNamespace, "peer-apiserver").Kubeconfig, "--authorization-webhook-cache-unauthorized-ttl=0",
	}})
	host := s.join(t, s.Invite(t, "balancer", "--provider", "edge"), "lb-1")[0]
	t.Run("a tenant", func(t *testing.T) { checkWhatATenantIsTold(t, s) })
	t.Run("a Service by class", func(t *testing.T) { checkServiceByClass(t, s, host) })
	t.Run("a Service by default", func(t *testing.T) { checkServiceByDefault(t, s) })
}

func checkWhatATenantIsTold(t *testing.T, s *site) {
	s.HostCluster.CreateNamespace(t, "team")
	s.Kubectl(t, "create", "rolebinding", "tenant", "-n", "team", "--user", "tenant", "--clusterrole", "peer-apiserver:operator")
	s.Apply(t, lbProviderManifest("shared", "allow: {namespaces: [team], ports: [443, 8000-8999], addresses: [192.0.2.0/28]}")+
		lbProviderManifest("gold", "allow: {namespaceSelector: {matchLabels: {tier: gold}}}")+
		lbProviderManifest("closed", "allow: {namespaces: []}"))

	tenant := s.HostCluster.User(t, "tenant")
	framework.Eventually(t, "the tenant to read the providers", func() error {
		out, err := tenant.TryKubectl(t, "", "get", "lbp", "-o", "wide")
		if err != nil {
			return err
		}
		return framework.HasText(strings.Join(strings.Fields(out), " "), " team 443,8000-8999 192.0.2.0/28", " labels:tier=gold <all> <all>", " <none> <all> <all>", "service service true ")
	})
	_, err := tenant.TryKubectl(t, "", "patch", "lbp", "closed", "-p", `{"spec": {"allow": null}}`)
	framework.Must(t, framework.HasText(fmt.Sprint(err), "Forbidden"))

	// With --warnings-as-errors, kubectl fails after the write, and the error has what it printed.
	awaitWarning := func(provider string, port int, want string, flags ...string) {
		t.Helper()
		manifest := fmt.Sprintf(`{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "LBBinding", "metadata": {"name": "web"},
			"spec": {"provider": %q, "peerSelector": {}, "ports": [{"port": %d}]}}`, provider, port)
		framework.Eventually(t, "the warning "+want, func() error {
			out, err := tenant.TryKubectl(t, manifest, append([]string{"apply", "-n", "team", "-f", "-", "--warnings-as-errors"}, flags...)...)
			if want == "" {
				return err
			}
			return framework.HasText(fmt.Sprint(out, err), "lbbinding.peering.peer-apiserver.io/web ", "Warning: this spec will be refused: "+want)
		})
	}
	const dryRun = "--dry-run=server"
	awaitWarning("shared", 443, "", dryRun)
	awaitWarning("shared", 22, "spec.ports: 22 is not among the ports that the provider shared allows, [443 8000-8999]", dryRun)
	awaitWarning("shard", 443, "spec.provider: there is no provider named shard; open to the namespace team: edge, service, shared\n", dryRun, "--server-side")
	awaitWarning("gold", 443, "spec.provider: gold may not be used from the namespace team, whose labels do not match tier=gold", dryRun)
	s.Kubectl(t, "label", "namespace", "team", "tier=gold")
	awaitWarning("gold", 443, "", dryRun)
	awaitWarning("closed", 443, "spec.provider: closed may not be used from the namespace team")
	if listed := tenant.Kubectl(t, "get", "peering", "-n", "team", "-o", "name"); strings.TrimSpace(listed) != "lbbinding.peering.peer-apiserver.io/web" {
		t.Errorf("the category has more than the namespace's own objects:\n%s", listed)
	}
	s.Kubectl(t, "wait", "-n", "team", "lbb/web", "--for=condition=Accepted=False")
}

func serviceManifest(name, class string, port, nodePort int) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Service
metadata: {name: %s}
spec: {type: LoadBalancer, loadBalancerClass: %s, ports: [{port: %d, nodePort: %d}]}
`, name, class, port, nodePort)
}

// awaitField waits until a field of an object in the default namespace has a value.
func (s *site) awaitField(t *testing.T, object, path, want string) {
	t.Helper()
	framework.Eventually(t, object+" to have "+path, func() error {
		got, err := s.TryKubectl(t, "", "get", object, "-o", "jsonpath={"+path+"}")
		if err == nil && got != want {
			err = fmt.Errorf("it is %q, want %q", got, want)
		}
		return err
	})
}

func checkServiceByClass(t *testing.T, s *site, host *framework.Machine) {
	const class, ingress = "example.com/edge", ".status.loadBalancer.ingress[*].ip"
	// The service provider reads Services too, but only those with its label.
	readsAllServices := func() bool {
		return slices.ContainsFunc(s.HostCluster.AuditLog(t), func(event auditv1.Event) bool {
			return strings.HasSuffix(event.User.Username, ":peer-apiserver") &&
				strings.HasPrefix(event.RequestURI, "/api/v1/services?") && !strings.Contains(event.RequestURI, "labelSelector")
		})
	}
	if readsAllServices() {
		t.Error("the server reads all Services although no provider has a class")
	}

	// A backend stands in for kube-proxy on the Node's node port.
	node := startNodePort(t, 30080)
	s.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: Node, metadata: {name: node-1}, status: {addresses: [{type: InternalIP, address: %q}]}}\n", node)+
		lbProviderManifest("edge", "loadBalancerClass: "+class)+serviceManifest("web", class, 80, 30080)+serviceManifest("foreign", "example.com/other", 81, 30081))
	s.awaitField(t, "service/web", ingress, host.Host.Address)
	host.Await(t, "traffic to the Node", func() error { return framework.Reaches(host.URL(80), "node") })
	framework.Eventually(t, "the audit log to show the reading", func() error { return framework.HasText(fmt.Sprint(readsAllServices()), "true") })
	load := framework.StartHTTPLoad(t, 20, host.URL(80))

	t.Log("with its class removed, the Service keeps its balancer, which still follows it")
	s.Apply(t, lbProviderManifest("edge", ""))
	s.AwaitEvent(t, "Service", namespace, "web", "LoadBalancerClassChanged")
	s.Apply(t, serviceManifest("late", class, 82, 30082))
	s.Kubectl(t, "annotate", "service", "web", "a=b")
	s.awaitField(t, "lbb/service-web", ".status.appliedSpec.parameters.a", "b")

	t.Log("with its class moved, only a Service that has no balancer goes to the new provider")
	s.Apply(t, lbProviderManifest("core", "loadBalancerClass: "+class))
	s.awaitField(t, "lbb/service-late", ".spec.provider", "core")
	framework.Eventually(t, "the Event", func() error {
		return framework.HasText(s.Kubectl(t, "events", "--for", "service/web"), "now belongs to the provider core. The load balancer stays with edge")
	})
	load.StopClean(t)
	_, err := s.TryKubectl(t, "", "delete", "lbp", "edge")
	framework.Must(t, framework.HasText(fmt.Sprint(err), "1 binding (default/service-web)"))

	t.Log("deleting the binding moves the Service")
	s.Kubectl(t, "delete", "lbb", "service-web")
	s.awaitField(t, "lbb/service-web", ".spec.provider", "core")
	s.awaitField(t, "service/web", ingress, "")
	s.Kubectl(t, "delete", "service", "web", "late")
	s.awaitField(t, "service/foreign", ".metadata.finalizers", "")

	t.Log("with no provider for its class, deleting the binding releases the Service")
	s.Apply(t, lbProviderManifest("edge", "loadBalancerClass: example.com/other"))
	s.awaitField(t, "service/foreign", ingress, host.Host.Address)
	s.Apply(t, lbProviderManifest("edge", ""))
	s.Kubectl(t, "delete", "lbb", "service-foreign")
	s.awaitField(t, "service/foreign", ingress, "")
	s.awaitField(t, "service/foreign", ".metadata.finalizers", "")

	framework.Eventually(t, "the warning of hosts that are left", func() error {
		_, err := s.TryKubectl(t, "", "delete", "lbp", "edge", "--dry-run=server", "--warnings-as-errors")
		return framework.HasText(fmt.Sprint(err), "Warning: the hosts of edge (lb-1) stay joined")
	})
}

// startNodePort answers "node" on a port of a new address, and returns that address.
func startNodePort(t *testing.T, port int) string {
	address := framework.NewAddress(t)
	server := &http.Server{Addr: framework.HostPort(address, port), ReadHeaderTimeout: framework.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, "node")
	})}
	go func() { _ = server.ListenAndServe() }()
	t.Cleanup(func() { _ = server.Close() })
	return address
}

// checkServiceByDefault starts with a default, the provider "service", that cannot serve a Service.
func checkServiceByDefault(t *testing.T, s *site) {
	const class = "example.com/flag"
	server := s.Replicas[0]
	server.SetFlags("--load-balancer-class=" + class)
	server.Restart(t)
	server.WaitReady(t)
	s.Apply(t, serviceManifest("waiting", class, 83, 30083))
	s.AwaitEvent(t, "Service", namespace, "waiting", "SyncLoadBalancerFailed")
	s.awaitField(t, "service/waiting", ".metadata.finalizers", "")
	s.Apply(t, lbProviderManifest("edge", "default: true"))
	s.awaitField(t, "lbb/service-waiting", ".spec.provider", "edge")
	s.AwaitEvent(t, "Service", namespace, "waiting", "EnsuredLoadBalancer")
}
