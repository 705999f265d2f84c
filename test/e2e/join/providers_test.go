//go:build e2e

package join_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// awaitRow waits until "kubectl get" prints all these parts, with columns one space apart.
func (e edge) awaitRow(t *testing.T, object string, parts ...string) {
	t.Helper()
	framework.Eventually(t, "kubectl get "+object, func() error {
		out, err := e.TryKubectl(t, "", strings.Fields("get "+object)...)
		if err != nil {
			return err
		}
		return framework.HasText(strings.Join(strings.Fields(out), " "), parts...)
	})
}

func TestJoinANarrowedAllowListCutsNoTraffic(t *testing.T) {
	t.Parallel()
	e := edge{startAggregated(t)}
	host := e.join(t, e.inviteHosts(t, "edge"), "lb-1")[0]
	e.addPeer(t, "a")
	e.bind(t, "web", edgePort)
	e.awaitTraffic(t, host, "a")
	load := framework.StartHTTPLoad(t, 20, host.URL(edgePort))

	e.Kubectl(t, "patch", "lbprovider", "edge", "-p", `{"spec": {"allow": {"namespaceSelector": {"matchLabels": {"tier": "gold"}}}}}`)
	e.awaitRow(t, "lbb -A", "1/1 True", "NoLongerAllowed")
	e.awaitRow(t, "lbp edge", "1/1 True", "NoLongerAllowed")
	e.awaitRow(t, "events -A", "Warning NoLongerAllowed lbbinding/web", "Normal HostJoined lbprovider/edge")
	e.addPeer(t, "b")
	e.awaitTraffic(t, host, "a", "b")
	e.bind(t, "refused", edgePort+1)
	e.awaitRow(t, "lbb refused", "False", "NotAllowed")

	e.Kubectl(t, "label", "namespace", namespace, "tier=gold")
	e.awaitServedBy(t, host)
	framework.Eventually(t, "the binding that was refused", func() error { return framework.Reaches(host.URL(edgePort+1), "a", "b") })
	e.Kubectl(t, "label", "namespace", namespace, "tier-")
	e.awaitRow(t, "lbp edge -o jsonpath={.status.conditions}", "no longer admits 2 of the balancers")
	load.StopClean(t)
}

// recordChanges returns a function that gives every version that a watch has shown, as describe puts it, without repeats.
func recordChanges[T any](t *testing.T, w watch.Interface, describe func(T) string) func() string {
	t.Cleanup(w.Stop)
	var mu sync.Mutex
	var seen []string
	add := func(text string) {
		mu.Lock()
		defer mu.Unlock()
		seen = slices.Compact(append(seen, text))
	}
	go func() {
		for event := range w.ResultChan() {
			if object, ok := event.Object.(T); ok && event.Type != watch.Deleted {
				add(describe(object))
			} else {
				add(string(event.Type))
			}
		}
		add("the watch ended")
	}()
	return func() string {
		mu.Lock()
		defer mu.Unlock()
		return strings.Join(seen, ", ")
	}
}

func TestJoinAMirrorOutlastsLeadersWhoseFilesDiffer(t *testing.T) {
	t.Parallel()
	e, hosts := startFileProvider(t, 3)
	e.awaitRow(t, "lbp edge -o wide", "edge remote true", "8000-8001")
	if out := e.Kubectl(t, "get", "lbp", "edge", "-o", "yaml"); strings.Contains(out, "https://") || strings.Contains(out, hosts[0].Host.Address) {
		t.Errorf("the mirror shows the file's hosts:\n%s", out)
	}
	token := framework.TokenIn(e.inviteHosts(t, "edge"))
	for _, h := range hosts {
		h.SetFlags("--join=" + token)
		h.Restart(t)
	}
	e.awaitHosts(t, "lb-1=true lb-2=true")
	e.awaitServedBy(t, hosts...)

	// The first replica loses its file and then stays up, so that the watches on it see everything.
	lacking, others := e.Replicas[0], e.Replicas[1:]
	lacking.RemoveFlag("--provider-config")
	lacking.Restart(t)
	lacking.WaitReady(t)
	providers, err := e.Peering.LBProviders().Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=edge"})
	framework.Must(t, err)
	providerVersions := recordChanges(t, providers, func(p *v1alpha1.LBProvider) string {
		return fmt.Sprintf("mirror=%s default=%t ports=%d", p.Labels[v1alpha1.LabelMirror], p.Spec.Default, len(p.Spec.Allow.Ports))
	})
	bindings, err := e.Peering.LBBindings(namespace).Watch(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	bindingVersions := recordChanges(t, bindings, func(b *v1alpha1.LBBinding) string {
		return fmt.Sprint("ready=", meta.IsStatusConditionTrue(b.Status.Conditions, v1alpha1.ConditionReady))
	})

	// While a replica has the provider in its file, that one leads, and the mirror stays.
	framework.Leader(t, others...)
	others[0].Stop(t)
	framework.Leader(t, others[1])
	e.addPeer(t, "b")
	e.awaitTraffic(t, hosts[0], "a", "b")
	e.awaitRow(t, "lbp edge", "edge remote")

	others[1].Stop(t)
	e.awaitRow(t, "lbp edge", "edge joined true 2/2 True")

	// A replica that comes back with the old file does not take the lead, or turn the LBProvider back.
	others[0].Start(t)
	others[0].WaitReady(t)
	e.addPeer(t, "c")
	e.awaitTraffic(t, hosts[0], "a", "b", "c")
	if !lacking.Leads(t) {
		t.Error("a replica that has the LBProvider gave up the lead")
	}
	framework.Eventually(t, "the provider's versions", func() error {
		if got := providerVersions(); got != "mirror=remote default=false ports=1, mirror= default=true ports=1" {
			return fmt.Errorf("they are %s", got)
		}
		return nil
	})
	if got := bindingVersions(); got != "ready=true" {
		t.Errorf("the binding's versions are %s", got)
	}
}
