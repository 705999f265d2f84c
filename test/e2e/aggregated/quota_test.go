//go:build e2e

package aggregated

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// createQuotaNamespace creates a namespace with a quota, and waits until the server enforces it.
func (c cluster) createQuotaNamespace(t *testing.T, namespace string, peers, bindings int) {
	t.Helper()
	c.CreateNamespace(t, namespace)
	c.setQuota(t, namespace, 0, bindings)
	c.awaitAdmission(t, namespace, "any", `exceeded quota`)
	c.setQuota(t, namespace, peers, bindings)
}

// setQuota applies a ResourceQuota, and waits until kube-controller-manager has filled in its status.
func (c cluster) setQuota(t *testing.T, namespace string, peers, bindings int) {
	t.Helper()
	c.Apply(t, fmt.Sprintf(`
apiVersion: v1
kind: ResourceQuota
metadata: {name: peering}
spec: {hard: {count/peerendpoints.peering.peer-apiserver.io: %d, count/lbbindings.peering.peer-apiserver.io: %d}}
`, peers, bindings), "-n", namespace)
	c.awaitOutput(t, fmt.Sprintf(`lbbindings\S+ \d+/%d, count/peerendpoints\S+ \d+/%d `, bindings, peers), "get", "quota", "-n", namespace)
}

func (c cluster) testQuota(t *testing.T) {
	const namespace = "quota"
	in := "--namespace=" + namespace
	c.createQuotaNamespace(t, namespace, 1, 1)
	c.awaitAdmission(t, namespace, "dry-run", `^<nil>$`)
	peer := newPeer("first")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
	_, err := c.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
	c.Apply(t, bindingManifest("first", framework.FreePort()), in, "--server-side")

	second := &framework.Backend{Name: "second", Address: framework.Loopback, Port: 80}
	for _, manifest := range []string{peerManifest(second), bindingManifest("second", framework.FreePort())} {
		for _, way := range []string{"--server-side=false", "--server-side=true"} {
			_, err := c.TryKubectl(t, manifest, "apply", in, way, "-f", "-")
			wantMatch(t, fmt.Sprint(err), `Forbidden.*exceeded quota: peering, requested: count/\S+=1, used: count/\S+=1, limited: count/\S+=1`)
		}
	}
	t.Log("a peer's certificate is no way around it")
	agent := framework.NewClient(t, framework.LoadConfig(t, c.server.Issue(t, "peer", "second", in, "--labels=app=web")))
	wantMatch(t, fmt.Sprint(createPeer(t, agent, namespace, "second")), `exceeded quota`)

	t.Log("what exists goes on working, and a deletion makes room")
	c.Kubectl(t, "label", "pep/first", "lbb/first", "a=b", in)
	_, err = c.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), "first",
		&v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "a"}}, metav1.CreateOptions{FieldManager: "test"})
	framework.Must(t, err)
	c.Kubectl(t, "delete", "pep/first", in)
	framework.Eventually(t, "room for a peer", func() error { return createPeer(t, agent, namespace, "second") })

	t.Log("while the host is down, only new objects under a quota are refused")
	third := framework.NewClient(t, framework.LoadConfig(t, c.server.Issue(t, "peer", "third", in, "--labels=app=web")))
	elsewhere := framework.NewClient(t, framework.LoadConfig(t, c.server.Issue(t, "peer", "elsewhere", "--namespace=default", "--labels=app=web")))
	c.Freeze(t)
	defer c.Resume(t)
	if err := createPeer(t, third, namespace, "third"); !apierrors.IsServiceUnavailable(err) {
		t.Errorf("got %v, want 503", err)
	}
	framework.Must(t, createPeer(t, elsewhere, "default", "elsewhere"))
	// This is how an agent registers again after a restart.
	_, err = agent.Peering.PeerEndpoints(namespace).Patch(t.Context(), "second", types.ApplyPatchType,
		[]byte(peerManifest(second)), metav1.PatchOptions{FieldManager: "agent", Force: new(true)})
	framework.Must(t, err)
}

func (c cluster) testServiceQuota(t *testing.T) {
	const namespace = "service-quota"
	in := "--namespace=" + namespace
	c.createQuotaNamespace(t, namespace, 0, 0)
	c.Apply(t, serviceManifest("over"), in)
	c.awaitOutput(t, `service/over .*exceeded quota`, "get", "events", in)
	wantMatch(t, c.Kubectl(t, "get", "lbb", in), `^$`)
	c.Kubectl(t, "delete", "service", "over", in, "--timeout=60s")
}

func (c cluster) testQuotaAcrossReplicas(t *testing.T) {
	const namespace, allowed = "quota-race", 10
	options := c.options
	options.Join = c.server
	other := framework.StartServer(t, options)
	defer other.Stop(t)
	c.createQuotaNamespace(t, namespace, allowed, 0)
	replicas := []*framework.Server{c.server, other}

	var created atomic.Int32
	var clients sync.WaitGroup
	for i := range 4 * allowed {
		clients.Go(func() {
			// As in kube-apiserver, a create that keeps losing the race for the quota gets a conflict.
			err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
				return createPeer(t, replicas[i%2].Direct, namespace, fmt.Sprint("peer-", i))
			})
			if err == nil {
				created.Add(1)
			} else if !apierrors.IsForbidden(err) {
				t.Error(err)
			}
		})
	}
	clients.Wait()
	if got := created.Load(); got != allowed {
		t.Errorf("%d peers were created under a quota of %d", got, allowed)
	}
}

func TestReleasedRolesWorkWithoutQuotas(t *testing.T) {
	t.Parallel()
	released, err := framework.Run(framework.Command{Path: "git", Args: []string{"-C", framework.Root(t), "show", "8c241fd:" + rbacFile}}, "")
	if err != nil {
		t.Fatalf("%v; this test needs the repository's history: git fetch --unshallow", err)
	}
	c := startCluster(t, released)
	c.StartControllerManager(t, "resourcequota")
	c.setQuota(t, "default", 0, 0)
	tourKubectl(t, framework.NewClient(t, c.Config), "default")
	log := c.server.Log()
	wantMatch(t, log, `ResourceQuotas are not enforced; grant the server list and watch on resourcequotas, and update on resourcequotas/status`)
	if lines := regexp.MustCompile(`(?m)^E.*forbidden.*$`).FindAllString(log, -1); len(lines) != 1 {
		t.Errorf("want one error about a permission, got:\n%s", strings.Join(lines, "\n"))
	}

	t.Log("a peer registers while the host is down")
	agent := framework.NewClient(t, framework.LoadConfig(t, c.server.Issue(t, "peer", "alone", "--namespace=default", "--labels=app=web")))
	c.Freeze(t)
	framework.Must(t, createPeer(t, agent, "default", "alone"))
	c.Resume(t)

	t.Log("today's roles take effect with no restart")
	c.Apply(t, readFile(t, rbacFile))
	c.awaitAdmission(t, "default", "any", `exceeded quota`)
}
