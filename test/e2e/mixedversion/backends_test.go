//go:build e2e

package mixedversion

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const backendsPath = bindingsPath + "/web/backends"

// createWeb makes a binding with the one backend web-1. Once it returns, the replica leads.
func createWeb(t *testing.T, leader *framework.Server) {
	t.Helper()
	_, err := leader.Peering.PeerEndpoints("default").Create(t.Context(), framework.StartBackend(t, "web-1", framework.NewAddress(t)).Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = leader.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the binding's backend", func() error { return leader.HasReadyBackends(t.Context(), "default", "web", 1) })
}

func wantLiveView(t *testing.T, client *framework.Client) {
	t.Helper()
	view, err := client.Peering.LBBindings("default").GetBackends(t.Context(), "web", metav1.GetOptions{})
	if err != nil || len(view.Backends) != 1 || !view.Backends[0].Ready || view.Backends[0].Connections == nil {
		t.Fatalf("got %+v, %v", view, err)
	}
	wantText(t, client.Kubectl(t, "get", "lbbinding", "web", "--subresource", "backends", "-o", "yaml"), "kind: LBBindingBackends")
	if table := client.Kubectl(t, "get", "lbbinding", "web", "--subresource", "backends"); !regexp.MustCompile(`\nweb-1 +true +<none> +Unchecked +0\n`).MatchString(table) {
		t.Errorf("the table is:\n%s", table)
	}
	framework.Must(t, get(t, client, bindingsPath+"/absent/backends").is(http.StatusNotFound))
}

func TestBackendsAtAnyReplica(t *testing.T) {
	t.Parallel()
	leader := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t)})
	createWeb(t, leader)
	follower := framework.StartServer(t, framework.ServerOptions{Join: leader})
	partial := framework.StartServer(t, framework.ServerOptions{Join: leader, Flags: []string{withoutBindings}})
	awaitRegistered(t, leader, follower)
	for _, replica := range []*framework.Server{leader, follower, partial} {
		wantLiveView(t, replica.Client)
	}
	// This replica picks one that serves lbbindings at random, so some of these make two hops.
	for range 20 {
		framework.Must(t, get(t, partial.Client, backendsPath).is(http.StatusOK))
	}
	wantLiveView(t, framework.NewClient(t, framework.LoadConfig(t, follower.Issue(t, "viewer", "dashboard"))))
	peer := framework.NewClient(t, framework.LoadConfig(t, follower.Issue(t, "peer", "web-1", "--namespace=default")))
	framework.Must(t, get(t, peer, backendsPath).is(http.StatusForbidden))

	for i := range 10 {
		name := fmt.Sprint("new-", i)
		_, err := follower.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding(name, "web"), metav1.CreateOptions{})
		framework.Must(t, err)
		_, err = follower.Peering.LBBindings("default").GetBackends(t.Context(), name, metav1.GetOptions{})
		framework.Must(t, err)
	}

	// A replica with another CA cannot ask the leader, and the guard does not then guess.
	ca := framework.NewCA(t, "others")
	pair := ca.Issue(t, "replica", nil)
	partial.RemoveFlag("--runtime-config")
	partial.SetFlags("--peer-ca-file="+ca.File, "--proxy-client-cert-file="+pair.CertFile, "--proxy-client-key-file="+pair.KeyFile)
	partial.Restart(t)
	partial.WaitReady(t)
	refused := get(t, partial.Client, backendsPath)
	framework.Must(t, refused.is(http.StatusServiceUnavailable))
	wantText(t, refused.body, "certificate")
	wantText(t, partial.Kubectl(t, "peering", "status", "web", "-o", "json"), `"liveError": "`)
	partial.Stop(t)

	// Until the follower takes over, it says to retry, and never that there is no such thing.
	leader.Freeze(t)
	framework.Must(t, get(t, follower.Client, backendsPath).is(http.StatusServiceUnavailable))
	framework.Eventually(t, "the new leader's view", func() error {
		answer := get(t, follower.Client, backendsPath)
		if answer.code != http.StatusOK {
			framework.Must(t, answer.is(http.StatusServiceUnavailable))
		}
		return answer.is(http.StatusOK)
	})
	leader.Resume(t)
	awaitStatus(t, leader.Client, backendsPath, http.StatusOK)
}

func TestBackendsThroughTheAPIService(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	options := framework.ServerOptions{Kube: kube, Etcd: kube.Etcd, ProviderConfig: "default: proxy\nproviders: [{name: proxy, proxy: {bindAddress: 127.0.0.1}}]"}
	options.Join = framework.StartServer(t, options)
	createWeb(t, options.Join)
	follower := framework.StartServer(t, options)
	follower.Register(t)
	framework.Eventually(t, "the APIService to reach the follower", func() error {
		if get(t, kube.Client, backendsPath); follower.Metric(t, reroutedRequests, `code="200"`) == 0 {
			return fmt.Errorf("%s has forwarded nothing", follower.Name)
		}
		return nil
	})

	kube.Kubectl(t, "apply", "-f", framework.Root(t)+"/artifacts/default/user-roles.yaml")
	for _, role := range []string{"viewer", "operator"} {
		kube.Kubectl(t, "create", "rolebinding", role, "--clusterrole=peer-apiserver:"+role, "--user="+role)
		wantLiveView(t, kube.User(t, role))
	}

	// The released roles do not name the subresource.
	kube.Kubectl(t, "create", "role", "released", "--verb=get,list,patch", "--resource=lbbindings,peerendpoints")
	kube.Kubectl(t, "create", "rolebinding", "released", "--role=released", "--user=released")
	released := kube.User(t, "released")
	if _, err := released.Peering.LBBindings("default").GetBackends(t.Context(), "web", metav1.GetOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("got %v, want Forbidden", err)
	}
	wantText(t, released.Kubectl(t, "peering", "status"), "VERSION\n  web-1 ")
	if _, err := released.TryKubectl(t, "", "peering", "drain", "web-1"); err == nil || !strings.Contains(err.Error(), "web-1 is the last ready backend") {
		t.Errorf("draining the last backend gave error %v", err)
	}
}
