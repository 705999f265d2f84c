//go:build e2e

package controlplane

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

type keys = map[string]string

// expectKeys compares labels or annotations, leaving out those that the provider always sets.
func (d *direct) expectKeys(what string, got, want keys) {
	d.Helper()
	got = maps.Collect(maps.All(got))
	maps.DeleteFunc(got, func(key, _ string) bool {
		return strings.HasPrefix(key, v1alpha1.GroupName) || strings.HasPrefix(key, "endpointslice.") || strings.HasPrefix(key, "service.") || key == discoveryv1.LabelServiceName
	})
	if diff := cmp.Diff(want, got); diff != "" {
		d.Errorf("%s: %s", what, diff)
	}
}

// expectMetadata calls Ensure in a new provider, as after a restart, and checks all the objects.
func (d *direct) expectMetadata(serviceLabels, serviceAnnotations, copiedLabels keys) {
	d.Helper()
	d.provider = newProvider(d.T, d.kube)
	d.ensure()
	service := d.service(d.request.Name)
	d.expectKeys("the Service's labels", service.Labels, serviceLabels)
	d.expectKeys("the Service's annotations", service.Annotations, serviceAnnotations)
	endpoints, err := d.endpoints(service.Name)
	framework.Must(d, err)
	d.expectKeys("the Endpoints' labels", endpoints.Labels, copiedLabels)
	d.expectKeys("the Endpoints' annotations", endpoints.Annotations, keys{})
	slices := slicesOf(d.T, d.kube, "default", service.Name)
	if len(slices) == 0 {
		d.Error("the Service has no slices")
	}
	for _, slice := range slices {
		d.expectKeys("a slice's labels", slice.Labels, copiedLabels)
		d.expectKeys("a slice's annotations", slice.Annotations, keys{})
	}
}

func testMetadata(t *testing.T, kube *framework.KubeAPIServer) {
	const name, scrape = "app.kubernetes.io/name", "prometheus.io/scrape"
	d := newDirect(t, kube, "labelled", 1)
	parameters := d.request.Spec.Parameters
	maps.Copy(parameters, keys{"label." + name: "db", "label.team": "a", "annotation." + scrape: "true"})
	both := keys{name: "db", "team": "a"}
	d.expectMetadata(both, keys{scrape: "true"}, both)

	// The audit log is written after the response, so the last write shows that no other came before it.
	d.ensure()
	parameters["annotation."+scrape] = "false"
	d.ensure()
	framework.Eventually(t, "the writes", func() error {
		return same(writes(t, kube, t.Name()), "create services", "create endpointslices", "create endpointslices", "create endpoints", "update services")
	})

	kube.Kubectl(t, "label", "service,endpoints,endpointslices", "--selector=team=a", "--overwrite", "team=b", name+"-")
	kube.Kubectl(t, "label", "service", "labelled", "theirs=1")
	kube.Kubectl(t, "annotate", "service", "labelled", "theirs=2", scrape+"-")
	d.expectMetadata(keys{name: "db", "team": "a", "theirs": "1"}, keys{scrape: "false", "theirs": "2"}, both)

	delete(parameters, "label.team")
	delete(parameters, "annotation."+scrape)
	d.expectMetadata(keys{name: "db", "theirs": "1"}, keys{"theirs": "2"}, keys{name: "db"})

	// A new cluster IP replaces the Service.
	delete(parameters, "label."+name)
	parameters["clusterIP"] = "10.96.0.60"
	d.expectMetadata(keys{"theirs": "1"}, keys{"theirs": "2"}, keys{})
}

func testRefusedAnnotation(t *testing.T, kube *framework.KubeAPIServer) {
	// The API server allows this only on a Service of type LoadBalancer.
	const refused = "annotation.service.beta.kubernetes.io/load-balancer-source-ranges"
	d := newDirect(t, kube, "annotated", 1)
	parameters := d.request.Spec.Parameters
	expectUnsupported := func() {
		t.Helper()
		_, err := d.provider.Ensure(t.Context(), d.request)
		if refusal, ok := errors.AsType[*provider.RefusedError](err); !ok || refusal.Reason != v1alpha1.ReasonUnsupported || !strings.Contains(refusal.Message, "LoadBalancer") {
			t.Fatalf("got the error %v, want Unsupported with the API server's reason", err)
		}
	}
	parameters["clusterIP"], parameters[refused] = "10.96.0.61", "192.0.2.0/24"
	expectUnsupported()

	delete(parameters, refused)
	d.ensure()
	before := d.service("annotated")
	parameters["clusterIP"], parameters[refused] = "None", "192.0.2.0/24"
	expectUnsupported()
	if after := d.service("annotated"); after.ResourceVersion != before.ResourceVersion {
		t.Errorf("a refused annotation changed the Service to %+v", after)
	}
}

const labelPolicy = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-cost-centre}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [services]}]
  validations:
  - {expression: "!has(object.metadata.labels) || !('cost-centre' in object.metadata.labels)", reason: Forbidden, message: ask finance}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-cost-centre}
spec: {policyName: no-cost-centre, validationActions: [Deny]}
`

// Only after a refusal does the controller go on with the last accepted spec, so that the endpoints follow the peers.
func testLabelThatAPolicyForbids(t *testing.T, kube *framework.KubeAPIServer) {
	d := newDirect(t, kube, "policed", 1)
	d.ensure()
	kube.Apply(t, labelPolicy)
	framework.Eventually(t, "the policy to take effect", func() error {
		_, err := kube.TryKubectl(t, "", "label", "service", "policed", "cost-centre=1", "--dry-run=server")
		return framework.HasText(fmt.Sprint(err), "ask finance")
	})
	d.request.Spec.Parameters["label.cost-centre"] = "1"
	_, err := d.provider.Ensure(t.Context(), d.request)
	if refusal, ok := errors.AsType[*provider.RefusedError](err); !ok || !strings.Contains(refusal.Message, "ask finance") {
		t.Errorf("got the error %v, want a refusal with the policy's message", err)
	}
}

// testMetadataOfABinding goes through the server. Like testRepair, it ends long before the first resync.
func testMetadataOfABinding(t *testing.T, kube *framework.KubeAPIServer) {
	setTeam := func(value string) {
		kube.Kubectl(t, "patch", "lbbinding", "db-primary", "-n", "db", "--type=merge", "-p", `{"spec": {"parameters": {"label.example.com/team": `+value+`}}}`)
	}
	expectLabelled := func(kinds ...string) {
		t.Helper()
		framework.Eventually(t, "the labelled objects", func() error {
			out, err := kube.TryKubectl(t, "", "get", "service,endpoints,endpointslices", "-n", "db", "--selector=example.com/team=a", "-o", "jsonpath={.items[*].kind}")
			return errors.Join(err, same(strings.Fields(out), kinds...))
		})
	}
	setTeam(`"a"`)
	expectLabelled("Service", "Endpoints", "EndpointSlice")
	kube.Kubectl(t, "label", "service", "db-primary", "-n", "db", "example.com/team-")
	expectLabelled("Service", "Endpoints", "EndpointSlice")
	setTeam("null")
	expectLabelled()
}
