//go:build e2e

package skew

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func wantPeeringError(t *testing.T, via *framework.Server, line string, parts ...string) {
	t.Helper()
	if _, err := via.Direct.TryKubectl(t, "", strings.Fields("peering "+line)...); err == nil || !containsAll(err.Error(), parts...) {
		t.Fatalf("%s: got %v, want %q", line, err, parts)
	}
}

func awaitMirror(t *testing.T, via *framework.Server, name string) {
	t.Helper()
	framework.Eventually(t, "the mirror of "+name, func() error {
		mirror, err := via.Direct.Peering.LBProviders().Get(t.Context(), name, metav1.GetOptions{})
		if err == nil && mirror.Labels[v1alpha1.LabelMirror] != "proxy" {
			err = fmt.Errorf("its labels are %v", mirror.Labels)
		}
		return err
	})
}

func TestSkewJoiningWaitsForEveryReplica(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	old := framework.StartServer(t, framework.ServerOptions{Path: released.program(t, "peer-apiserver"), Etcd: etcd})
	wantPeeringError(t, old, "invite peer", "has no Invitations", "upgrade")
	wantPeeringError(t, old, "revoke db-1", "has no Revocations", "upgrade")

	t.Log("an upgraded replica refuses, also when the released one routes to it")
	upgraded := framework.StartServer(t, framework.ServerOptions{Join: old})
	awaitRecord(t, upgraded, old, released, v1alpha1.ReasonReady)
	for _, resource := range []string{"invitations", "credentials", "revocations", "lbproviders"} {
		old.Await(t, "a route to "+resource, func() error {
			_, err := old.Direct.Raw(t.Context(), "/apis/"+v1alpha1.SchemeGroupVersion.String()+"/"+resource)
			return err
		})
	}
	for _, via := range []*framework.Server{upgraded, old} {
		for _, line := range []string{"invite peer", "invite balancer --provider edge", "revoke db-1"} {
			wantPeeringError(t, via, line, "API level 2", recordName(old))
		}
		_, err := via.Direct.Peering.LBProviders().Create(t.Context(), &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge"}}, metav1.CreateOptions{})
		if !containsAll(fmt.Sprint(err), "API level 2", recordName(old)) {
			t.Fatalf("an LBProvider: %v", err)
		}
	}
	if stored, err := etcd.Client(t).Get(t.Context(), "/peer-apiserver/api-level"); err != nil || stored.Count > 0 {
		t.Fatalf("refused writes left the level %v, %v", stored, err)
	}

	t.Log("once both are upgraded, a token lists both")
	current.restartServer(t, old)
	awaitRecord(t, upgraded, old, current, v1alpha1.ReasonReady)
	framework.Eventually(t, "both URLs in a token", func() error {
		token, err := join.ParseToken(upgraded.Kubectl(t, "peering", "invite", "peer", "-o", "token"))
		if err == nil && !slices.Equal(token.ServerURLs, []string{upgraded.URL(), old.URL()}) {
			err = fmt.Errorf("it has %q", token.ServerURLs)
		}
		return err
	})
}

func TestSkewMirrorsAreHarmlessToARollback(t *testing.T) {
	t.Parallel()
	providers := func(name string) string {
		return "--provider-config=" + framework.WriteFile(t, "providers.yaml",
			"apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\nproviders: [{name: "+name+", proxy: {bindAddress: 127.0.0.1}}]")
	}
	etcd := framework.StartEtcd(t)
	server := framework.StartServer(t, framework.ServerOptions{Etcd: etcd, Flags: []string{providers("first")}})
	awaitMirror(t, server, "first")
	if stored, err := etcd.Client(t).Get(t.Context(), "/peer-apiserver/api-level"); err != nil || stored.Count > 0 {
		t.Fatalf("a mirror left the level %v, %v", stored, err)
	}

	t.Log("the release runs on that storage, with another provider")
	server.SetFlags(providers("second"))
	released.restartServer(t, server)
	backend := framework.StartBackend(t, "web-1", framework.Loopback)
	_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), backend.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	address := create(t, server, framework.NewBinding("web", "web"))
	awaitAnswers(t, address, []string{"web-1"})

	t.Log("the next upgrade brings the mirrors up to date")
	current.restartServer(t, server)
	awaitAnswers(t, address, []string{"web-1"})
	awaitMirror(t, server, "second")
	server.Kubectl(t, "wait", "--for=delete", "lbprovider/first", "--timeout=1m")
}
