//go:build e2e

package mixedversion

import (
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// mixed is three replicas. The host cluster's APIService points at old, which does not serve lbbindings. The
// two newer ones do.
type mixed struct {
	kube  *framework.KubeAPIServer
	old   *framework.Server
	newer []*framework.Server
	// audits has the audit log of old, and then those of newer.
	audits []string
}

func TestMixedVersionRouting(t *testing.T) {
	t.Parallel()
	m := &mixed{kube: framework.StartKubeAPIServer(t, framework.KubeOptions{})}
	audited := func(flags ...string) []string {
		file := filepath.Join(framework.TempDir(t), "audit.log")
		m.audits = append(m.audits, file)
		return append(flags, "--audit-log-path="+file, "--audit-policy-file="+framework.WriteFile(t, "policy", framework.AuditPolicy))
	}
	m.old = framework.StartServer(t, framework.ServerOptions{Kube: m.kube, Etcd: m.kube.Etcd, Flags: audited(withoutBindings)})
	for _, client := range m.clients() {
		framework.Must(t, get(t, client, bindingsPath).is(http.StatusNotFound))
	}
	for range 2 {
		m.newer = append(m.newer, framework.StartServer(t, framework.ServerOptions{Join: m.old, Flags: audited()}))
	}
	awaitRegistered(t, m.newer...)
	awaitStatus(t, m.old.Direct, bindingsPath, http.StatusOK)
	// The host cluster reads discovery and OpenAPI once a minute, or when the APIService changes. Recreate it
	// to avoid the wait.
	m.kube.Kubectl(t, "delete", "apiservice", "v1alpha1."+v1alpha1.GroupName)
	m.old.Register(t)

	for way, client := range m.clients() {
		t.Run("verbs "+way, func(t *testing.T) { m.testVerbs(t, client, way) })
		t.Run("kubectl "+way, func(t *testing.T) { testKubectl(t, client) })
		t.Run("identity "+way, func(t *testing.T) { m.testIdentity(t, client) })
	}
	m.testOutage(t)
}

func (m *mixed) clients() map[string]*framework.Client {
	return map[string]*framework.Client{"direct": m.old.Direct, "through-host": m.kube.Client}
}

func (m *mixed) testVerbs(t *testing.T, client *framework.Client, name string) {
	before, notFound := m.old.Metric(t, reroutedRequests), m.old.Metric(t, reroutedRequests, `code="404"`)
	framework.Must(t, get(t, client, apiPath+"/peerendpoints").is(http.StatusOK))
	framework.Must(t, get(t, client, apiPath+"/widgets").is(http.StatusNotFound))
	if got := m.old.Metric(t, reroutedRequests, `code="404"`) - notFound; got != 0 {
		t.Errorf("%v requests for a resource that nobody serves were rerouted", got)
	}

	bindings := client.Peering.LBBindings("default")
	events, err := bindings.Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + name})
	framework.Must(t, err)
	defer events.Stop()
	_, err = bindings.Create(t.Context(), framework.NewBinding(name, "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	awaitEvent(t, events, watch.Added, func(*v1alpha1.LBBinding) bool { return true })
	// Only a replica that serves bindings can have programmed it.
	awaitEvent(t, events, watch.Modified, func(b *v1alpha1.LBBinding) bool { return b.Status.AppliedSpec != nil })
	_, err = bindings.Patch(t.Context(), name, types.MergePatchType, []byte(`{"metadata": {"labels": {"a": "b"}}}`), metav1.PatchOptions{})
	framework.Must(t, err)
	awaitEvent(t, events, watch.Modified, func(b *v1alpha1.LBBinding) bool { return b.Labels["a"] == "b" })
	wantText(t, get(t, client, bindingsPath+"/"+name+"/status").body, `"appliedSpec"`)
	framework.Must(t, bindings.Delete(t.Context(), name, metav1.DeleteOptions{}))
	awaitEvent(t, events, watch.Deleted, func(*v1alpha1.LBBinding) bool { return true })

	if got := m.old.Metric(t, reroutedRequests) - before; got < 5 {
		t.Errorf("%v requests were counted as rerouted, want at least 5", got)
	}
	for _, replica := range m.newer {
		if got := replica.Metric(t, reroutedRequests); got != 0 {
			t.Errorf("%s rerouted %v requests", replica.Name, got)
		}
	}
}

func awaitEvent(t *testing.T, events watch.Interface, kind watch.EventType, matches func(*v1alpha1.LBBinding) bool) {
	t.Helper()
	for timeout := time.After(framework.Timeout); ; {
		select {
		case event, open := <-events.ResultChan():
			if !open || event.Type == watch.Error {
				t.Fatalf("the watch ended before %s: %+v", kind, event.Object)
			}
			if event.Type == kind && matches(event.Object.(*v1alpha1.LBBinding)) {
				return
			}
		case <-timeout:
			t.Fatalf("no %s event", kind)
		}
	}
}

func testKubectl(t *testing.T, client *framework.Client) {
	framework.Eventually(t, "kubectl explain on a cold cache", func() error {
		_, err := framework.NewClient(t, client.Config).TryKubectl(t, "", "explain", "lbbindings.spec.peerSelector")
		return err
	})
	cold := framework.NewClient(t, client.Config)
	cold.Apply(t, `---
{apiVersion: peering.peer-apiserver.io/v1alpha1, kind: LBBinding, metadata: {name: applied}, spec: {peerSelector: {matchLabels: {a: b}}, ports: [{port: 80}]}}`)
	wantText(t, cold.Kubectl(t, "get", "lbb"), "applied")
	cold.Kubectl(t, "delete", "lbb", "applied")
}

// testIdentity uses a service account, which has a UID and extras, and no right to read bindings.
func (m *mixed) testIdentity(t *testing.T, client *framework.Client) {
	config := rest.AnonymousClientConfig(client.Config)
	config.BearerToken = m.kube.ServiceAccount(t, "default", "nobody").Config.BearerToken
	framework.Must(t, get(t, framework.NewClient(t, config), bindingsPath, "X-Remote-Group", "system:masters").is(http.StatusForbidden))

	m.kube.Apply(t, `---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: reader}, rules: [{apiGroups: ["*"], resources: [lbbindings], verbs: [list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: reader}, roleRef: {kind: Role, name: reader}, subjects: [{kind: ServiceAccount, name: reader}]}`)
	config.BearerToken = m.kube.ServiceAccount(t, "default", "reader").Config.BearerToken
	reader := framework.NewClient(t, config)
	awaitStatus(t, reader, bindingsPath, http.StatusOK)
	// The header claims a user in system:masters, encoded as a replica would send it.
	framework.Must(t, get(t, reader, bindingsPath, "X-Peer-Proxy-User", "CgFhGg5zeXN0ZW06bWFzdGVycw==").is(http.StatusUnauthorized))
	id := types.UID(get(t, reader, bindingsPath, "X-Remote-User", "admin").header.Get("Audit-Id"))

	var users []authenticationv1.UserInfo
	framework.Eventually(t, "the request in two replicas' audit logs", func() error {
		users = nil
		for _, file := range m.audits {
			events := framework.ReadAuditLog(t, file)
			if i := slices.IndexFunc(events, func(e auditv1.Event) bool { return e.AuditID == id }); i >= 0 {
				users = append(users, events[i].User)
			}
		}
		if len(users) != 2 {
			return fmt.Errorf("it is in %d", len(users))
		}
		return nil
	})
	// The host cluster forwards a UID only if it is configured to.
	if first := users[0]; first.Username != "system:serviceaccount:default:reader" || len(first.Extra) == 0 || first.UID == "" && client == m.old.Direct {
		t.Errorf("the first replica saw %+v", first)
	}
	if diff := cmp.Diff(users[0], users[1]); diff != "" {
		t.Errorf("the user changed between replicas (-first +second):\n%s", diff)
	}
}

func (m *mixed) testOutage(t *testing.T) {
	// A killed replica's PeerEndpoint stays Ready until its lease expires.
	m.newer[0].Kill(t)
	inDoubt := 0
	framework.Eventually(t, "a write to be tried at the dead replica", func() error {
		_, err := m.old.Direct.Peering.LBBindings("default").Create(t.Context(), framework.NewBinding("dry", "web"), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		// One write may be sent on the old connection before the proxy notices that it is closed. The proxy
		// must not retry that write.
		if err != nil && strings.Contains(err.Error(), "may or may not have taken effect") {
			if inDoubt++; inDoubt == 1 {
				return err
			}
		}
		framework.Must(t, err)
		if m.old.Metric(t, "peer_apiserver_reroute_errors_total", `reason="dial"`) == 0 {
			return errors.New("no dial has failed")
		}
		return nil
	})

	events, err := m.old.Direct.Peering.LBBindings("default").Watch(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	defer events.Stop()
	m.old.Signal(t, syscall.SIGTERM)
	framework.Within(t, 20*time.Second, "a replica with a rerouted watch to stop", func() error {
		if m.old.Running() {
			return errors.New("it is running")
		}
		return nil
	})
	m.newer[1].Stop(t)

	m.old.Start(t)
	framework.Eventually(t, "503 from the restarted replica", func() error {
		got := get(t, m.old.Direct, bindingsPath)
		if got.code == http.StatusNotFound {
			t.Fatal("404 for a known resource")
		}
		return got.is(http.StatusServiceUnavailable)
	})
	m.old.WaitReady(t)
	m.old.Register(t)
	for _, client := range m.clients() {
		got := get(t, client, bindingsPath)
		framework.Must(t, got.is(http.StatusServiceUnavailable))
		wantText(t, got.body, "only other replicas serve lbbindings")
		framework.Must(t, get(t, client, apiPath+"/peerendpoints").is(http.StatusOK))
	}

	for _, replica := range m.newer {
		m.kube.Kubectl(t, "delete", "peerendpoint", "-n", "peer-system", replicaPeerName(replica.Address, replica.Port))
	}
	for _, client := range m.clients() {
		awaitStatus(t, client, bindingsPath, http.StatusNotFound)
	}
}
