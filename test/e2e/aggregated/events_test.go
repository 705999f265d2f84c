//go:build e2e

package aggregated

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// testEvents lets a peer's lease expire behind a binding, and reads what happened with kubectl as reader.
func testEvents(t *testing.T, server *framework.Server, reader *framework.Client) {
	const namespace, in = "story", "--namespace=story"
	peer := framework.StartBackend(t, "db-1", framework.Loopback).Peer("web")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
	peers := server.Peering.PeerEndpoints(namespace)
	_, err := peers.Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
	server.Apply(t, bindingManifest("db", framework.FreePort()), in)
	reader.AwaitEvent(t, "LBBinding", namespace, "db", v1alpha1.ReasonNoReadyBackends)
	watcher := framework.Start(t, reader.KubectlCommand(t, "get", "events", "--all-namespaces", "--watch"))
	follower := framework.Start(t, reader.KubectlCommand(t, "events", in, "--watch"))

	beat := func() {
		_, err := peers.CreateLease(t.Context(), peer.Name, &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "one"}}, metav1.CreateOptions{})
		framework.Must(t, err)
	}
	beat()
	reader.AwaitEvent(t, "LBBinding", namespace, "db", v1alpha1.ReasonReady)
	server.Kubectl(t, "patch", "pep", peer.Name, in, "-p", `{"spec": {"lease": {"durationSeconds": 2}}}`)
	beat()
	const stopped = `Heartbeats from "one" have stopped`
	for _, kubectl := range []*framework.Process{watcher, follower} {
		kubectl.Await(t, "the watch to show the expiry", func() error { return match(kubectl.Log(), `Warning +LeaseExpired +\S+/db-1 +`+stopped) })
	}

	for command, want := range map[string]string{
		"describe peerendpoint db-1": `Events:\n.*\n.*\n +Normal +Ready .*\n +Warning +LeaseExpired +\S+ +peer-apiserver +` + stopped + `.\n$`,
		"describe lbbinding db":      `(?s)Events:\n.*Warning +NoReadyBackends .*Normal +Ready `,
		"get ev":                     `(?s)^LAST SEEN +TYPE +REASON +OBJECT +MESSAGE\n.*NoReadyBackends +lbbinding/db .*LeaseExpired +peerendpoint/db-1 `,
		"get events -A -o wide":      `story +\S+ +Warning +LeaseExpired +peerendpoint/db-1 +peer-apiserver`,
		"get events --sort-by=.lastTimestamp --field-selector=reason=LeaseExpired": `^LAST SEEN .*\n.*LeaseExpired .*\n$`,
		"events --for=pep/db-1":     `^LAST SEEN .*\n.*Ready +PeerEndpoint/db-1 .*\n.*LeaseExpired .*\n$`,
		"events -A --types=Warning": `story .*LeaseExpired`,
		"get events -o yaml":        `reason: LeaseExpired`,
	} {
		wantMatch(t, reader.Kubectl(t, append(strings.Fields(command), in)...), want)
	}
	if count := strings.Count(server.Log(), `object="story/db-1" kind="PeerEndpoint"`); count != 2 {
		t.Errorf("the log has %d lines for the peer's two transitions", count)
	}
	wantMatch(t, server.Log(), `"Event occurred" .*object="story/db-1" .*reason="LeaseExpired"`)
}

func TestEventsThatTheHostClusterRefusesAreLogged(t *testing.T) {
	t.Parallel()
	// The server may create Events only where a Role allows it.
	c := startCluster(t, strings.Replace(readFile(t, rbacFile), "resources: [events]", "resources: [nothing]", 1))
	kube, server := c.KubeAPIServer, c.server
	namespaces := []string{"missing", "closed", "open"}
	for _, namespace := range namespaces {
		kube.CreateNamespace(t, namespace)
		if namespace != "closed" {
			kube.Kubectl(t, "create", "role", "events", "--verb=create", "--resource=events", "--namespace="+namespace)
			kube.Kubectl(t, "create", "rolebinding", "events", "--role=events", "--serviceaccount=peer-system:peer-apiserver", "--namespace="+namespace)
		}
		peer := framework.StartBackend(t, "a", framework.Loopback).Peer("web")
		peer.Spec.Lease, peer.Spec.Drain = &v1alpha1.LeasePolicy{DurationSeconds: 600}, true
		_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
		framework.Must(t, err)
	}
	kube.AwaitEvent(t, "PeerEndpoint", "open", "a", v1alpha1.ReasonDrained)
	// No controller empties the namespace, so its peer outlives it, as after a restore into another cluster.
	kube.Kubectl(t, "delete", "namespace", "missing", "--wait=false")
	missing, err := kube.Kube.CoreV1().Namespaces().Get(t.Context(), "missing", metav1.GetOptions{})
	framework.Must(t, err)
	missing.Spec.Finalizers = nil
	_, err = kube.Kube.CoreV1().Namespaces().Finalize(t.Context(), missing, metav1.UpdateOptions{})
	framework.Must(t, err)
	kube.Kubectl(t, "wait", "--for=delete", "namespace/missing")

	const holders = 5
	for _, namespace := range namespaces {
		for holder := range holders {
			beat := &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: fmt.Sprint(holder), TakeOver: true}}
			_, err := server.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), "a", beat, metav1.CreateOptions{})
			framework.Must(t, err)
		}
	}
	// Events are stored in order, so all the refused ones have been tried by then.
	kube.AwaitEvent(t, "PeerEndpoint", "open", "a", "LeaseTakenOver")
	for pattern, want := range map[string]int{
		`Cannot store an Event.*forbidden`:             1,
		`Cannot store an Event.*not found`:             1,
		`object="missing/a" .*reason="LeaseTakenOver"`: holders - 1,
		`object="closed/a" .*reason="LeaseTakenOver"`:  holders - 1,
	} {
		if lines := regexp.MustCompile(pattern).FindAllString(server.Log(), -1); len(lines) != want {
			t.Errorf("want %d lines with %s in the log, got %q", want, pattern, lines)
		}
	}
}
