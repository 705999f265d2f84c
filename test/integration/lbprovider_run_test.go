package integration

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/balancer"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// edgeSite is a server of its own, for tests of its provider edge.
type edgeSite struct{ *testNamespace }

func (e edgeSite) providers() peeringclient.LBProviderInterface {
	return e.server.client.PeeringV1alpha1().LBProviders()
}

func (e edgeSite) create(spec v1alpha1.LBProviderSpec) {
	e.Helper()
	_, err := e.providers().Create(e.Context(), &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Spec: spec}, metav1.CreateOptions{})
	must(e.T, err)
}

func (e edgeSite) get() *v1alpha1.LBProvider {
	e.Helper()
	object, err := e.providers().Get(e.Context(), "edge", metav1.GetOptions{})
	must(e.T, err)
	return object
}

func (e edgeSite) setAllow(allow string) {
	e.Helper()
	_, err := e.providers().Patch(e.Context(), "edge", types.JSONPatchType, []byte(`[{"op": "add", "path": "/spec/allow", "value": `+allow+`}]`), metav1.PatchOptions{})
	must(e.T, err)
}

func (e edgeSite) providerIs(name, kind, want string, parts ...string) func() error {
	return func() error {
		object, err := e.providers().Get(e.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return hasCondition(object.Status.Conditions, kind, want, parts...)
	}
}

func (e edgeSite) providerGone() error {
	if _, err := e.providers().Get(e.Context(), "edge", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return fmt.Errorf("reading the provider gives the error %w", err)
	}
	return nil
}

// runHost runs a peer-balancer with the built-in proxy, which joins edge as lb.
func (e edgeSite) runHost() (stop func()) { return e.runHostIn(e.TempDir()) }

func (e edgeSite) runHostIn(stateDir string) (stop func()) {
	return e.runHostAt(stateDir, e.freePort())
}

func (e edgeSite) runHostAt(stateDir string, controlPort int32) (stop func()) {
	e.Helper()
	secret := join.NewSecret()
	invitation, err := e.server.client.PeeringV1alpha1().Invitations(options.SystemNamespace).Create(e.Context(), &v1alpha1.Invitation{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"},
		Spec:       v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRoleBalancer, Provider: "edge", SecretHash: join.HashSecret(secret)},
	}, metav1.CreateOptions{})
	must(e.T, err)
	token := join.Token{
		Role: invitation.Spec.Role, Namespace: invitation.Namespace, Invitation: invitation.Name, Secret: secret,
		CAHash: invitation.Status.CAHash, ServerURLs: invitation.Status.ServerURLs,
	}
	args := []string{"--join", token.Encode(), "--name", "lb", "--provider", "proxy", "--state-dir", stateDir, "--listen", fmt.Sprint("127.0.0.1:", controlPort)}
	ctx, cancel := context.WithCancel(e.Context())
	var running sync.WaitGroup
	running.Go(func() {
		var stderr strings.Builder
		if balancer.Main(ctx, args, io.Discard, &stderr) != 0 {
			e.Error(stderr.String())
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	e.Cleanup(stop)
	return stop
}

func (e edgeSite) freePort() int32 {
	listener, port := listen(e.T)
	must(e.T, listener.Close())
	return port
}

func (e edgeSite) bind(name string) (port int32) {
	port = e.freePort()
	e.addBinding(name, func(spec *v1alpha1.LBBindingSpec) { spec.Provider, spec.Ports[0].Port = "edge", port })
	return port
}

// restartWith restarts the server with a file that has these lines, or with none.
func (e edgeSite) restartWith(lines string) {
	e.Helper()
	e.server.tweak = nil
	if lines != "" {
		file := filepath.Join(e.TempDir(), "providers.yaml")
		must(e.T, os.WriteFile(file, []byte("apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\n"+lines), 0o600))
		e.server.tweak = func(o *options.Options) { o.ProviderConfig = file }
	}
	e.server.restart(e.T)
}

func TestABindingFollowsItsLBProviderFromStartToEnd(t *testing.T) {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	e.addServer("a")
	port := e.bind("web")
	eventually(t, e.bindingIs("web", "Accepted", "False/UnknownProvider"))

	e.create(v1alpha1.LBProviderSpec{Default: true})
	eventually(t, e.bindingIs("web", "Ready", "False/NoHosts", "kubectl peering invite balancer --provider edge"))
	eventually(t, e.providerIs("edge", "Ready", "False/NoHosts"))
	e.bind("brief")
	eventually(t, e.bindingIs("brief", "Ready", "False/NoHosts"))
	e.deleteBinding("brief")
	eventually(t, e.bindingGone("brief"))

	stopHost := e.runHost()
	e.bind("kept")
	eventually(t, e.bindingIs("kept", "Ready", "True/Ready"))
	eventually(t, e.bindingIs("web", "Ready", "True/Ready"))
	must(t, answeredBy(port, "a")())
	eventually(t, e.providerIs("edge", "Ready", "True/Ready"))
	status := e.get().Status
	if diff := cmp.Diff([]v1alpha1.ProviderHost{{Name: "lb", Address: "127.0.0.1", Ready: true}}, status.Hosts); diff != "" || !status.Default {
		t.Errorf("default is %t, and the hosts are (-want +got):\n%s", status.Default, diff)
	}
	view, err := e.server.client.PeeringV1alpha1().RESTClient().Get().Namespace(e.name).Resource("lbbindings").Name("web").SubResource("backends").DoRaw(t.Context())
	if err != nil || !strings.Contains(string(view), `"lb"`) {
		t.Errorf("the view of the backends is %s, with the error %v", view, err)
	}

	// A host that is gone holds up a deletion until its PeerEndpoint is gone too.
	stopHost()
	eventually(t, e.providerIs("edge", "Degraded", "True/HostsFailing", "lb"))
	e.deleteBinding("web")
	eventually(t, e.bindingIs("web", "Ready", "False/Deleting", "waiting until every host"))
	must(t, e.server.client.PeeringV1alpha1().PeerEndpoints(options.SystemNamespace).Delete(t.Context(), "lb", metav1.DeleteOptions{}))
	eventually(t, e.bindingGone("web"))
	eventually(t, e.bindingIs("kept", "Ready", "False/NoHosts"))
	if status := e.binding("kept").Status; len(status.Ingress) > 0 || status.Backends.Ready > 0 {
		t.Errorf("with no host, the status is %+v", status)
	}
	e.deleteBinding("kept")
	eventually(t, e.bindingGone("kept"))
	inDefault := &testNamespace{T: t, server: e.server, name: metav1.NamespaceDefault}
	for _, reason := range []string{"HostJoined", "HostFailing", "HostLeft"} {
		eventually(t, inDefault.eventsAre("involvedObject.kind=LBProvider,reason="+reason, reason))
	}

	must(t, e.providers().Delete(t.Context(), "edge", metav1.DeleteOptions{}))
	e.bind("late")
	eventually(t, e.bindingIs("late", "Accepted", "False/UnknownProvider", "one of: fake, proxy"))
	e.create(v1alpha1.LBProviderSpec{})
	eventually(t, e.bindingIs("late", "Ready", "False/NoHosts"))
}

func TestABalancerThatARevokedHostKeptIsRemovedThroughABindingOfItsName(t *testing.T) {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	e.addServer("a")
	e.create(v1alpha1.LBProviderSpec{})
	stateDir := t.TempDir()
	stopHost := e.runHostIn(stateDir)
	port := e.bind("web")
	eventually(t, answeredBy(port, "a"))
	eventually(t, e.bindingIs("web", "Ready", "True/Ready"))
	stopHost()
	_, err := e.server.client.PeeringV1alpha1().Revocations().Create(t.Context(), &v1alpha1.Revocation{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "lb-"},
		Spec:       v1alpha1.RevocationSpec{Role: v1alpha1.CredentialRoleBalancer, Name: "lb"},
	}, metav1.CreateOptions{})
	must(t, err)
	e.deleteBinding("web")
	eventually(t, e.bindingGone("web"))

	e.runHostIn(stateDir)
	e.addBinding("next", func(spec *v1alpha1.LBBindingSpec) { spec.Provider, spec.Ports[0].Port = "edge", port })
	eventually(t, e.bindingIs("next", "Accepted", "False/Conflict"))
	e.bind("web")
	e.deleteBinding("web")
	eventually(t, e.bindingIs("next", "Ready", "True/Ready"))
}

func TestAnLBProvidersAllowListAppliesAtOnce(t *testing.T) {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	e.create(v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{Namespaces: []string{}}})
	e.runHost()
	e.addServer("a")
	port := e.bind("web")
	eventually(t, e.bindingIs("web", "Ready", "False/NotAllowed"))
	e.setAllow(`{}`)
	eventually(t, e.bindingIs("web", "Ready", "True/Ready"))

	e.setAllow(`{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "another"}}}`)
	eventually(t, e.bindingIs("web", "Degraded", "True/NoLongerAllowed", "labels do not match"))
	eventually(t, e.providerIs("edge", "Degraded", "True/NoLongerAllowed", "admits 1 of"))
	eventually(t, e.eventsAre("reason=NoLongerAllowed", "NoLongerAllowed"))
	if text := fmt.Sprint(e.get()); strings.Contains(text, e.name) {
		t.Errorf("the provider names the tenant: %s", text)
	}
	e.addServer("b")
	eventually(t, answeredBy(port, "a", "b"))
	must(t, e.bindingIs("web", "Ready", "True/Ready")())
	must(t, e.bindingIs("web", "Accepted", "False/NotAllowed")())

	e.setAllow(`{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "` + e.name + `"}}}`)
	eventually(t, e.bindingIs("web", "Accepted", "True/Accepted"))
	eventually(t, e.eventsAre("reason=Recovered", "Recovered"))
	eventually(t, func() error {
		if conditions := e.get().Status.Conditions; len(conditions) != 1 {
			return fmt.Errorf("the provider has the conditions %+v", conditions)
		}
		return nil
	})
}

func TestAFilesNarrowedAllowListIsReportedAfterARestart(t *testing.T) {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	e.addPeer("a")
	e.addBinding("web")
	eventually(t, e.bindingIs("web", "Ready", "True/Ready"))
	e.server.tweak = allowing(providerconfig.Allow{Ports: []providerconfig.PortRange{"443"}})
	e.server.restart(t)
	eventually(t, e.bindingIs("web", "Degraded", "True/NoLongerAllowed", "spec.ports: 80"))
	eventually(t, e.providerIs("fake", "Degraded", "True/NoLongerAllowed", "admits 1 of"))
	e.addPeer("b")
	eventually(t, e.sendsTo("web", "a,b"))
	must(t, e.bindingIs("web", "Ready", "True/Ready")())
}

func TestMirrorsFollowTheFileAndLeaveARealLBProviderAlone(t *testing.T) {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	const file = "default: edge\nproviders:\n- {name: edge, proxy: {}, allow: {namespaces: [], ports: [80, 8000-8999]}}\n"
	e.restartWith(file)
	eventually(t, e.providerIs("edge", "Ready", "True/Ready"))
	mirror := e.get()
	if allow := mirror.Spec.Allow; mirror.Labels[v1alpha1.LabelMirror] != "proxy" || !mirror.Spec.Default || !mirror.Status.Default ||
		allow.Namespaces == nil || allow.Addresses != nil || len(allow.Ports) != 2 || allow.Ports[1].StrVal != "8000-8999" {
		t.Errorf("the mirror is %+v", mirror)
	}
	e.wantStoredLevel("")

	e.restartWith(file)
	e.server.awaitLeader(t)
	consistently(t, time.Second, func() error {
		if diff := cmp.Diff(mirror, e.get()); diff != "" {
			return fmt.Errorf("a new leader wrote the mirror:\n%s", diff)
		}
		return nil
	})

	e.bind("web")
	e.restartWith("")
	eventually(t, e.providerIs("edge", "Ready", "False/NotConfigured"))
	e.deleteBinding("web")
	eventually(t, e.providerGone)

	own := v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{Namespaces: []string{e.name}}}
	e.create(own)
	e.restartWith(file)
	eventually(t, e.providerIs("edge", "Ready", "False/Shadowed"))
	e.bind("web")
	eventually(t, e.bindingIs("web", "Accepted", "False/NotAllowed"))
	if object := e.get(); !cmp.Equal(object.Spec, own) || len(object.Labels) > 0 {
		t.Errorf("the LBProvider has become %+v", object)
	}
}
