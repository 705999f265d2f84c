//go:build e2e

package aggregated

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	rbacFile      = "artifacts/default/server-rbac.yaml"
	balancerClass = "example.com/peers"
)

// cluster is a host cluster and a server that has only the rights of its service account.
type cluster struct {
	*framework.KubeAPIServer
	server  *framework.Server
	options framework.ServerOptions
}

func startCluster(t *testing.T, manifests string) cluster {
	// The server discovers only a kube-apiserver that is not on loopback.
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Address: framework.NewAddress(t)})
	kube.CreateNamespace(t, "peer-system")
	kube.Apply(t, manifests)
	options := framework.ServerOptions{
		Kube: kube, Etcd: kube.Etcd,
		ProviderConfig: "default: proxy\nproviders: [{name: proxy, proxy: {bindAddress: 127.0.0.1}}]",
		Flags: []string{
			"--kubeconfig=" + kube.ServiceAccount(t, "peer-system", "peer-apiserver").Kubeconfig,
			"--load-balancer-class=" + balancerClass,
		},
	}
	return cluster{kube, framework.StartServer(t, options), options}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(framework.Root(t), path))
	framework.Must(t, err)
	return string(data)
}

func newPeer(name string) *v1alpha1.PeerEndpoint {
	return (&framework.Backend{Name: name, Address: framework.Loopback, Port: 80}).Peer("web")
}

func createPeer(t *testing.T, client *framework.Client, namespace, name string) error {
	_, err := client.Peering.PeerEndpoints(namespace).Create(t.Context(), newPeer(name), metav1.CreateOptions{})
	return err
}

// awaitAdmission waits until a dry-run create of the peer returns an error that matches pattern. Success is
// matched as "<nil>".
func (c cluster) awaitAdmission(t *testing.T, namespace, name, pattern string) {
	t.Helper()
	framework.Eventually(t, "the verdict on "+name, func() error {
		_, err := c.Peering.PeerEndpoints(namespace).Create(t.Context(), newPeer(name), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return match(fmt.Sprint(err), pattern)
	})
}

func (c cluster) awaitOutput(t *testing.T, pattern string, args ...string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("kubectl ", args), func() error {
		out, err := c.TryKubectl(t, "", args...)
		return errors.Join(err, match(out, pattern))
	})
}

func serviceManifest(name string) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Service
metadata: {name: %s}
spec: {type: LoadBalancer, loadBalancerClass: %s, ports: [{port: %d}]}
`, name, balancerClass, framework.FreePort())
}

// policyManifest binds a policy to every write to this API. The last two arguments are
// added to the spec of the policy and of its binding.
func policyManifest(name, expression, policySpec, bindingSpec string) string {
	return fmt.Sprintf(`---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec: {
  matchConstraints: {resourceRules: [%[2]s]},
  validations: [{expression: %[3]q, message: refused by %[1]s}], %[4]s}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny], %[5]s}
`, name, everyWrite, expression, policySpec, bindingSpec)
}

const everyWrite = `{apiGroups: [peering.peer-apiserver.io], apiVersions: ["*"], operations: ["*"], resources: ["*/*"]}`

func inNamespace(name string) string {
	return "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: " + name + "}}"
}

// webhookManifest sends every write to this API to a webhook. kind is Mutating or Validating.
func webhookManifest(kind, clientConfig, more string) string {
	return fmt.Sprintf(`---
apiVersion: admissionregistration.k8s.io/v1
kind: %sWebhookConfiguration
metadata: {name: test}
webhooks: [{name: test.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: %s, rules: [%s], %s}]
`, kind, clientConfig, everyWrite, more)
}

// startWebhook returns the clientConfig of a webhook that answers as decide says.
func startWebhook(t *testing.T, decide func(*admissionv1.AdmissionRequest) admissionv1.AdmissionResponse) string {
	ca := framework.NewCA(t, "webhook")
	pair := ca.Issue(t, "webhook", nil, framework.Loopback)
	address := framework.HostPort(framework.Loopback, framework.FreePort())
	listener, err := net.Listen("tcp", address)
	framework.Must(t, err)
	server := &http.Server{ReadHeaderTimeout: framework.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(req.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		response := decide(review.Request)
		response.UID = review.Request.UID
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: &response})
	})}
	go func() { _ = server.ServeTLS(listener, pair.CertFile, pair.KeyFile) }()
	t.Cleanup(func() { _ = server.Close() })
	bundle, err := os.ReadFile(ca.File)
	framework.Must(t, err)
	return fmt.Sprintf(`{url: "https://%s", caBundle: %s}`, address, base64.StdEncoding.EncodeToString(bundle))
}

// requiredLabelsCRD imitates the kind that Gatekeeper generates from a ConstraintTemplate.
const requiredLabelsCRD = `---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: k8srequiredlabels.constraints.gatekeeper.sh}
spec:
  group: constraints.gatekeeper.sh
  scope: Cluster
  names: {kind: K8sRequiredLabels, plural: k8srequiredlabels}
  versions: [{name: v1beta1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
`

func TestHostClusterAdmission(t *testing.T) {
	t.Parallel()
	c := startCluster(t, readFile(t, rbacFile)+requiredLabelsCRD)
	c.StartControllerManager(t, "resourcequota")
	t.Run("webhooks", c.testWebhooks)
	t.Run("parameters of a custom kind", c.testCustomParameters)
	t.Run("parameters of a built-in kind", c.testBuiltInParameters)
	t.Run("quota", c.testQuota)
	t.Run("quota on the bindings of Services", c.testServiceQuota)
	t.Run("quota across replicas", c.testQuotaAcrossReplicas)
	// This one comes last, since it leaves rules that refuse everything.
	t.Run("the server's own writes", c.testOwnWrites)
}

func (c cluster) testWebhooks(t *testing.T) {
	const namespace = "webhooks"
	c.CreateNamespace(t, namespace)
	mutating := startWebhook(t, func(request *admissionv1.AdmissionRequest) admissionv1.AdmissionResponse {
		if request.Operation != admissionv1.Create {
			return admissionv1.AdmissionResponse{Allowed: true}
		}
		return admissionv1.AdmissionResponse{
			Allowed: true, PatchType: new(admissionv1.PatchTypeJSONPatch), Patch: []byte(`[{"op": "add", "path": "/spec/zone", "value": "west"}]`),
		}
	})
	validating := startWebhook(t, func(request *admissionv1.AdmissionRequest) admissionv1.AdmissionResponse {
		return admissionv1.AdmissionResponse{
			Allowed: request.Name == "good" && request.Operation == admissionv1.Create,
			Result:  &metav1.Status{Message: fmt.Sprintf("no %s for %s", request.Operation, request.UserInfo.Username)},
		}
	})
	c.Apply(t, webhookManifest("Mutating", mutating, inNamespace(namespace))+webhookManifest("Validating", validating, inNamespace(namespace)))
	c.awaitAdmission(t, namespace, "bad", `"test.example.com" denied the request: no CREATE for admin`)
	framework.Eventually(t, "the mutation", func() error {
		peer, err := c.Peering.PeerEndpoints(namespace).Create(t.Context(), newPeer("good"), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return errors.Join(err, match(peer.Spec.Zone, "west"))
	})
	framework.Must(t, createPeer(t, c.Client, namespace, "good"))
	_, err := c.TryKubectl(t, "", "label", "pep", "good", "a=b", "-n", namespace)
	wantMatch(t, fmt.Sprint(err), "no UPDATE for admin")
	wantMatch(t, fmt.Sprint(c.Peering.PeerEndpoints(namespace).Delete(t.Context(), "good", metav1.DeleteOptions{})), "no DELETE for admin")
}

func (c cluster) testCustomParameters(t *testing.T) {
	const namespace = "gatekeeper"
	c.CreateNamespace(t, namespace)
	c.Apply(t, `{"apiVersion": "constraints.gatekeeper.sh/v1beta1", "kind": "K8sRequiredLabels", "metadata": {"name": "rule"}, "spec": {"name": "good"}}`)
	c.Apply(t, policyManifest("custom", "object.metadata.name == params.spec.name",
		"paramKind: {apiVersion: constraints.gatekeeper.sh/v1beta1, kind: K8sRequiredLabels}",
		"paramRef: {name: rule, parameterNotFoundAction: Allow}, matchResources: {"+inNamespace(namespace)+"}"))
	c.awaitAdmission(t, namespace, "good",
		`'custom'.*grant it get, list and watch on k8srequiredlabels.constraints.gatekeeper.sh.*system:serviceaccount:peer-system:peer-apiserver`)

	c.Apply(t, framework.CodeUnder(t, "docs/admission.md", "Policies with parameters", "yaml")[0])
	c.awaitAdmission(t, namespace, "good", `^<nil>$`)
	c.awaitAdmission(t, namespace, "bad", `refused by custom`)
}

func (c cluster) testBuiltInParameters(t *testing.T) {
	const namespace = "configmaps"
	c.CreateNamespace(t, namespace)
	allowOnly := func(name string) {
		c.Apply(t, `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rule", "labels": {"rule": "name"}}, "data": {"name": "`+name+`"}}`, "-n", namespace)
	}
	allowOnly("good")
	policy := policyManifest("built-in", "object.metadata.name == params.data.name", "paramKind: {apiVersion: v1, kind: ConfigMap}",
		"paramRef: {selector: {matchLabels: {rule: name}}, parameterNotFoundAction: Deny}, matchResources: {"+inNamespace(namespace)+"}")
	c.Apply(t, policy)
	c.awaitAdmission(t, namespace, "good", `denied request`)
	if body, err := c.server.Direct.Raw(t.Context(), "/readyz"); err != nil {
		t.Errorf("a policy has made the server unready: %v\n%s", err, body)
	}
	c.awaitAdmission(t, namespace, "good", `grant it get, list and watch on configmaps`)

	grant := func(kind string, where ...string) {
		c.Kubectl(t, append([]string{"create", kind, "parameters", "--clusterrole=parameters", "--serviceaccount=peer-system:peer-apiserver"}, where...)...)
	}
	c.Kubectl(t, "create", "clusterrole", "parameters", "--verb=get,list,watch", "--resource=configmaps")
	grant("rolebinding", "-n", namespace)
	c.awaitAdmission(t, namespace, "good", `^<nil>$`)
	c.awaitAdmission(t, namespace, "bad", `refused by built-in`)

	t.Log("a policy that is made again follows its parameters")
	grant("clusterrolebinding")
	_, err := c.TryKubectl(t, policy, "delete", "-f", "-")
	framework.Must(t, err)
	c.awaitAdmission(t, namespace, "bad", `^<nil>$`)
	c.Apply(t, policy)
	c.awaitAdmission(t, namespace, "bad", `refused by built-in`)
	allowOnly("bad")
	c.awaitAdmission(t, namespace, "bad", `^<nil>$`)
}

func (c cluster) testOwnWrites(t *testing.T) {
	const namespace = "own-writes"
	in := "--namespace=" + namespace
	c.CreateNamespace(t, namespace)
	peers := c.Peering.PeerEndpoints(namespace)
	peer := newPeer("brief")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 2, DeleteAfterExpirySeconds: new(int32(0))}
	peer.Labels = nil
	_, err := peers.Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
	c.Apply(t, bindingManifest("web", framework.FreePort())+serviceManifest("deleted")+serviceManifest("handed-over"), in)
	c.awaitOutput(t, `^(\S+\n){3}$`, "get", "lbb", "-o", "name", in)

	t.Log("a policy that looks only at creates and updates")
	c.Apply(t, policyManifest("late", "request.operation == 'DELETE'", "", ""))
	c.awaitAdmission(t, namespace, "any", `refused by late`)
	c.Kubectl(t, "delete", "lbb", "web", in, "--timeout=60s")
	c.Apply(t, serviceManifest("refused"), in)
	c.awaitOutput(t, `service/refused .*refused by late`, "get", "events", in)
	c.Kubectl(t, "delete", "service", "refused", in, "--timeout=60s")

	t.Log("webhooks that are down")
	c.awaitOutput(t, `.`, "get", "pep", "-n", "kube-system", "-o", "name")
	c.Kubectl(t, "delete", "pep", "--all", "-n", "peer-system", "--wait=false")
	c.Kubectl(t, "delete", "pep", "--all", "-n", "kube-system", "--wait=false")
	down := fmt.Sprintf(`{url: "https://%s", caBundle: ""}`, framework.HostPort(framework.Loopback, framework.FreePort()))
	c.Apply(t, webhookManifest("Validating", down, "")+webhookManifest("Mutating", down, ""))
	c.awaitAdmission(t, namespace, "any", `failed calling webhook`)

	// A heartbeat with an option skips the fast path and goes to the generic handler, which runs admission.
	_, err = peers.CreateLease(t.Context(), peer.Name, &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "a"}}, metav1.CreateOptions{FieldManager: "test"})
	framework.Must(t, err)
	c.awaitOutput(t, `^$`, "get", "pep", "-o", "name", in)
	c.Kubectl(t, "delete", "service", "deleted", in, "--timeout=60s")

	c.server.RemoveFlag("--load-balancer-class")
	c.server.Restart(t)
	c.awaitOutput(t, `^$`, "get", "lbb", "-o", "name", in)
	c.awaitOutput(t, `True +Ready`, "get", "pep", "-n", "peer-system")
	c.awaitOutput(t, `True +Ready`, "get", "pep", "-n", "kube-system")
}
