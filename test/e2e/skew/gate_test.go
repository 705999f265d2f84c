//go:build e2e

package skew

import (
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const systemNamespace = "peer-system"

// gated has the fields of a binding's spec that choose each gated feature, by the field that a refusal names.
var gated = map[string]string{
	"spec.onLivenessLoss":                `"onLivenessLoss": "TrustHealthCheck", "healthCheck": {}`,
	"spec.healthCheck.tcpSocket.send":    `"healthCheck": {"tcpSocket": {"send": "PING\r\n"}}`,
	"spec.healthCheck.tcpSocket.sendHex": `"healthCheck": {"tcpSocket": {"sendHex": "00"}}`,
	"spec.healthCheck.tcpSocket.expect":  `"healthCheck": {"tcpSocket": {"expect": "+PONG"}}`,
	"spec.parameters":                    `"parameters": {"annotation.a": "b"}`,
	"spec.backupSelector":                `"backupSelector": {}`,
	"spec.maxConnectionsPerBackend":      `"maxConnectionsPerBackend": 1`,
}

func trusting(binding *v1alpha1.LBBinding) *v1alpha1.LBBinding {
	binding.Spec.OnLivenessLoss, binding.Spec.HealthCheck = v1alpha1.LivenessLossTrustHealthCheck, &v1alpha1.Probe{}
	return binding
}

func recordName(replica *framework.Server) string {
	return fmt.Sprintf("peer-apiserver-127-0-0-1-%d", replica.Port)
}

// awaitRecord waits until a replica's record shows that version, and that reason in its Ready condition.
func awaitRecord(t *testing.T, via, replica *framework.Server, v version, reason string) (record *v1alpha1.PeerEndpoint) {
	t.Helper()
	framework.Eventually(t, fmt.Sprintf("the record of a %s replica that is %s", v, reason), func() (err error) {
		if record, err = via.Direct.Peering.PeerEndpoints(systemNamespace).Get(t.Context(), recordName(replica), metav1.GetOptions{}); err != nil {
			return err
		}
		if isReleased := strings.HasSuffix(record.Spec.Version, "-8c241fd"); isReleased != (v == released) {
			return fmt.Errorf("its version is %s", record.Spec.Version)
		}
		return hasCondition(record.Status.Conditions, v1alpha1.ConditionReady, reason)
	})
	return record
}

// tryFeatures chooses each feature in each way, and wants every write refused with these words, or
// accepted if there are none. The binding "plain" must exist. Writes that should pass are dry runs.
func tryFeatures(t *testing.T, via *framework.Server, refusal ...string) {
	t.Helper()
	bindings := via.Direct.Peering.LBBindings(namespace)
	dryRuns := [][]string{{metav1.DryRunAll}}
	if len(refusal) > 0 {
		dryRuns = append(dryRuns, nil)
	}
	expect := func(what, path string, err error) {
		t.Helper()
		if len(refusal) == 0 && err != nil || len(refusal) > 0 && (!apierrors.IsInvalid(err) || !containsAll(err.Error(), append(refusal, path+": ")...)) {
			t.Fatalf("%s with %s: got %v, want the refusal %q", what, path, err, refusal)
		}
	}
	for _, dryRun := range dryRuns {
		_, err := bindings.Create(t.Context(), trusting(framework.NewBinding("new", "web")), metav1.CreateOptions{DryRun: dryRun})
		expect("a create", "spec.onLivenessLoss", err)
		for path, fields := range gated {
			spec := fmt.Sprintf(`{"provider": "proxy", "peerSelector": {}, "ports": [{"port": 1}], "deletionPolicy": "Delete", %s}`, fields)
			for _, name := range []string{"new", "plain"} {
				manifest := fmt.Appendf(nil, `{"apiVersion": %q, "kind": "LBBinding", "metadata": {"name": %q}, "spec": %s}`, v1alpha1.SchemeGroupVersion, name, spec)
				_, err = bindings.Patch(t.Context(), name, types.ApplyPatchType, manifest, metav1.PatchOptions{FieldManager: "git", Force: new(true), DryRun: dryRun})
				expect("an apply of "+name, path, err)
			}
			_, err = bindings.Patch(t.Context(), "plain", types.MergePatchType, fmt.Appendf(nil, `{"spec": %s}`, spec), metav1.PatchOptions{DryRun: dryRun})
			expect("a patch", path, err)
			_, err = bindings.Patch(t.Context(), "plain", types.MergePatchType, fmt.Appendf(nil, `{"status": {"appliedSpec": %s}}`, spec), metav1.PatchOptions{DryRun: dryRun}, "status")
			expect("a status", path, err)
		}
	}
}

// Replica a is current and leads throughout, while b goes through every state that the gate tells apart.
func TestSkewGate(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	a := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	framework.Leader(t, a)
	b := framework.StartServer(t, framework.ServerOptions{Path: released.program(t, "peer-apiserver"), Join: a})
	create(t, a, framework.NewBinding("plain", "web"))

	t.Log("beside a released replica")
	awaitRecord(t, a, b, released, v1alpha1.ReasonReady)
	tryFeatures(t, a, recordName(b), "upgrade")
	stored, err := etcd.Client(t).Get(t.Context(), "/peer-apiserver/api-level")
	if err != nil || stored.Count > 0 {
		t.Fatalf("refused writes left the level %v, %v", stored, err)
	}

	t.Log("once it has released its lease")
	b.Stop(t)
	tryFeatures(t, a)

	t.Log("once it is upgraded")
	current.restartServer(t, b)
	tryFeatures(t, b)
	upgraded := awaitRecord(t, a, b, current, v1alpha1.ReasonReady)
	tryFeatures(t, a)
	create(t, a, trusting(framework.NewBinding("trusting", "web")))

	t.Log("rolled back in place")
	released.restartServer(t, b)
	rolledBack := awaitRecord(t, a, b, released, v1alpha1.ReasonReady)
	if was, now := upgraded.Annotations[apilevel.Annotation], rolledBack.Annotations[apilevel.Annotation]; was == "" || now != was {
		t.Fatalf("the annotation went from %q to %q, so this tests no stale one", was, now)
	}
	tryFeatures(t, a, recordName(b), "upgrade")

	t.Log("a binding that has a feature is not stuck")
	a.Kubectl(t, "patch", "lbbinding", "trusting", "--type=merge", `--patch={"spec": {"idleTimeoutSeconds": 60}}`)
	a.Kubectl(t, "wait", "lbbinding/trusting", "--for=jsonpath={.status.appliedSpec.idleTimeoutSeconds}=60", "--timeout=1m")
	a.Kubectl(t, "delete", "lbbinding", "trusting")

	t.Log("killed and expired")
	b.Kill(t)
	awaitRecord(t, a, b, released, v1alpha1.ReasonLeaseExpired)
	tryFeatures(t, a, recordName(b), "expired", "kubectl delete peerendpoint -n "+systemNamespace)
	a.Kubectl(t, "delete", "peerendpoint", "-n", systemNamespace, recordName(b))
	tryFeatures(t, a)
}

// The record of the killed process is still held, at the first level, when its successor turns ready.
func TestSkewALoneUpgradedServerTakesFeaturesAtOnce(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{Path: released.program(t, "peer-apiserver")})
	create(t, server, framework.NewBinding("plain", "web"))
	awaitRecord(t, server, server, released, v1alpha1.ReasonReady)
	server.Kill(t)
	current.restartServer(t, server)
	tryFeatures(t, server)
}

func TestSkewAReplicaThatLacksAProviderGivesWayToAReleasedOne(t *testing.T) {
	t.Parallel()
	providers := func(name string) string {
		return fmt.Sprintf("providers: [{name: %s, proxy: {bindAddress: 127.0.0.1}}]", name)
	}
	old := framework.StartServer(t, framework.ServerOptions{Path: released.program(t, "peer-apiserver"), Etcd: framework.StartEtcd(t), ProviderConfig: providers("edge")})
	create(t, old, framework.NewBinding("web", "web"))
	awaitBinding(t, old, "web", v1alpha1.ConditionProgrammed, v1alpha1.ReasonProgrammed)
	lacking := framework.StartServer(t, framework.ServerOptions{Join: old, ProviderConfig: providers("other")})

	old.Stop(t)
	awaitBinding(t, lacking, "web", v1alpha1.ConditionAccepted, v1alpha1.ReasonUnknownProvider)
	released.restartServer(t, old)
	awaitBinding(t, lacking, "web", v1alpha1.ConditionAccepted, v1alpha1.ReasonAccepted)
	if leader := framework.Leader(t, old, lacking); leader != old {
		t.Errorf("%s leads", leader.Name)
	}
}
