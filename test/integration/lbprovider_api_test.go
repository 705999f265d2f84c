package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	applyv1alpha1 "github.com/peer-apiserver/peer-apiserver/pkg/generated/applyconfiguration/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// warnedClient is the admin's client for one goroutine. It keeps the warnings that it gets.
type warnedClient struct {
	peeringclient.PeeringV1alpha1Interface
	t      *testing.T
	warned warnings
}

func (s *testServer) warnedClient(t *testing.T, contentType string) *warnedClient {
	c, config := &warnedClient{t: t}, rest.CopyConfig(s.config)
	config.WarningHandler, config.ContentType = &c.warned, contentType
	c.PeeringV1alpha1Interface = clientset.NewForConfigOrDie(config).PeeringV1alpha1()
	return c
}

// wantWarning checks that since the last call there was one warning, which contains part, or none if part is empty.
func (c *warnedClient) wantWarning(part string) {
	c.t.Helper()
	if got := c.warned; len(got) != min(len(part), 1) || !strings.Contains(strings.Join(got, ""), part) {
		c.t.Errorf("got the warnings %q, want %q", got, part)
	}
	c.warned = nil
}

func (c *warnedClient) addProvider(name string, spec v1alpha1.LBProviderSpec) {
	c.t.Helper()
	_, err := c.LBProviders().Create(c.t.Context(), &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}, metav1.CreateOptions{})
	must(c.t, err)
}

func (c *warnedClient) patchProvider(name, patch string, subresource ...string) error {
	_, err := c.LBProviders().Patch(c.t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	return err
}

// tryBinding creates a binding in a dry run, and returns its provider.
func (c *warnedClient) tryBinding(namespace, provider string, change func(*v1alpha1.LBBindingSpec)) string {
	c.t.Helper()
	binding := newBinding("tried")
	binding.Spec.Provider = provider
	if change != nil {
		change(&binding.Spec)
	}
	binding, err := c.LBBindings(namespace).Create(c.t.Context(), binding, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	must(c.t, err)
	return binding.Spec.Provider
}

func naming(provider string) func(*v1alpha1.LBBindingSpec) {
	return func(spec *v1alpha1.LBBindingSpec) { spec.Provider = provider }
}

// TestTheLBProviderAPI has a server of its own, because LBProviders belong to no namespace. Each part removes those that it makes.
func TestTheLBProviderAPI(t *testing.T) {
	t.Parallel()
	server := newServer(t, allowing(providerconfig.Allow{Ports: []providerconfig.PortRange{"80"}}))
	for name, part := range map[string]func(*testNamespace, *warnedClient){
		"empty lists":          testAnEmptyAllowListStaysEmpty,
		"mirrors and status":   testMirrorsAndStatusAreTheServers,
		"deletion":             testAProviderWithBindingsIsNotDeleted,
		"deletion's finalizer": testAFinalizerDoesNotGetADeletionPastBindings,
		"deletion's race":      testABindingMayRaceADeletion,
		"default":              testTheDefaultFollowsAtOnce,
		"warnings":             testABindingThatWillBeRefusedGetsAWarning,
	} {
		t.Run(name, func(t *testing.T) {
			c := server.warnedClient(t, runtime.ContentTypeJSON)
			part(server.newNamespace(t), c)
			must(t, c.LBProviders().DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: "!" + v1alpha1.LabelMirror}))
		})
	}
}

func testAnEmptyAllowListStaysEmpty(s *testNamespace, c *warnedClient) {
	nothing := v1alpha1.ProviderAllow{Namespaces: []string{}, Ports: v1alpha1.AllowedPorts{}, Addresses: []string{}, Parameters: []string{}}
	const (
		empty   = `{"spec":{"allow":{"namespaces":[],"ports":[],"addresses":[],"parameters":[]}}}`
		removed = `{"spec":{"allow":{"namespaces":null,"ports":null,"addresses":null,"parameters":null}}}`
		header  = `{"apiVersion":"peering.peer-apiserver.io/v1alpha1","kind":"LBProvider","metadata":{"name":"NAME"},`
	)
	protobuf := s.server.warnedClient(s.T, runtime.ContentTypeProtobuf)
	type write func(name string, allow v1alpha1.ProviderAllow) error
	patch := func(kind types.PatchType, toNothing, toAll string) write {
		return func(name string, allow v1alpha1.ProviderAllow) error {
			body := toNothing
			if allow.Ports == nil {
				body = toAll
			}
			_, err := c.LBProviders().Patch(s.Context(), name, kind, []byte(strings.Replace(body, "NAME", name, 1)), metav1.PatchOptions{FieldManager: "git"})
			return err
		}
	}
	update := func(c *warnedClient) write {
		return func(name string, allow v1alpha1.ProviderAllow) error {
			return retry.RetryOnConflict(retry.DefaultRetry, func() error {
				provider, err := c.LBProviders().Get(s.Context(), name, metav1.GetOptions{})
				must(s.T, err)
				provider.Spec.Allow = allow
				_, err = c.LBProviders().Update(s.Context(), provider, metav1.UpdateOptions{})
				return err
			})
		}
	}
	for name, write := range map[string]write{
		"json":       update(c),
		"protobuf":   update(protobuf),
		"merge":      patch(types.MergePatchType, empty, removed),
		"strategic":  patch(types.StrategicMergePatchType, empty, removed),
		"json-patch": patch(types.JSONPatchType, `[{"op":"add","path":"/spec","value":`+empty[len(`{"spec":`):]+`]`, `[{"op":"remove","path":"/spec/allow"}]`),
		"apply":      patch(types.ApplyPatchType, header+empty[1:], header+`"spec":{}}`),
		"typed-apply": func(name string, allow v1alpha1.ProviderAllow) error {
			lists := applyv1alpha1.ProviderAllow()
			if allow.Ports != nil {
				lists.WithNamespaces(allow.Namespaces).WithPorts(allow.Ports).WithAddresses(allow.Addresses).WithParameters(allow.Parameters)
			}
			_, err := c.LBProviders().Apply(s.Context(), applyv1alpha1.LBProvider(name).WithSpec(applyv1alpha1.LBProviderSpec().WithAllow(lists)), metav1.ApplyOptions{FieldManager: "git"})
			return err
		},
	} {
		want := func(step string, allow v1alpha1.ProviderAllow, generation int64) {
			for _, reader := range []*warnedClient{c, protobuf} {
				got, err := reader.LBProviders().Get(s.Context(), name, metav1.GetOptions{})
				must(s.T, err)
				if diff := cmp.Diff(allow, got.Spec.Allow); diff != "" || got.Generation != generation {
					s.Errorf("%s, %s: the generation is %d, want %d\n%s", name, step, got.Generation, generation, diff)
				}
			}
		}
		c.addProvider(name, v1alpha1.LBProviderSpec{})
		must(s.T, write(name, nothing))
		want("emptied", nothing, 2)
		must(s.T, write(name, nothing))
		want("written again", nothing, 2)
		must(s.T, c.patchProvider(name, `{"metadata":{"labels":{"a":"b"}}}`))
		_, err := c.LBProviders().Apply(s.Context(), applyv1alpha1.LBProvider(name).WithAnnotations(map[string]string{"a": "b"}), metav1.ApplyOptions{FieldManager: "other"})
		must(s.T, err)
		_, err = c.LBProviders().Apply(s.Context(), applyv1alpha1.LBProvider(name), metav1.ApplyOptions{FieldManager: "other"})
		must(s.T, err)
		want("after others' writes", nothing, 2)
		must(s.T, write(name, v1alpha1.ProviderAllow{}))
		want("removed", v1alpha1.ProviderAllow{}, 3)
	}

	// An apply that drops one list prunes the object, and must leave the other lists empty.
	for _, body := range []string{empty, `{"spec":{"allow":{"ports":[]}}}`} {
		got, err := c.LBProviders().Patch(s.Context(), "pruned", types.ApplyPatchType, []byte(strings.Replace(header, "NAME", "pruned", 1)+body[1:]), metav1.PatchOptions{FieldManager: "git"})
		must(s.T, err)
		if got.Spec.Allow.Ports == nil || (got.Spec.Allow.Namespaces != nil) != (body == empty) {
			s.Errorf("applying %s gave %#v", body, got.Spec.Allow)
		}
	}
}

func testMirrorsAndStatusAreTheServers(s *testNamespace, c *warnedClient) {
	providers, label := c.LBProviders(), func(value string) string {
		return fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, v1alpha1.LabelMirror, value)
	}
	eventually(s.T, func() error {
		_, err := providers.Get(s.Context(), "proxy", metav1.GetOptions{})
		return err
	})
	for _, err := range []error{
		c.patchProvider("proxy", `{"spec":{"default":true}}`),
		c.patchProvider("proxy", label("null")),
		c.patchProvider("proxy", `{"metadata":{"finalizers":["example.com/keep"]}}`),
		providers.Delete(s.Context(), "proxy", metav1.DeleteOptions{}),
		providers.DeleteCollection(s.Context(), metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: v1alpha1.LabelMirror}),
	} {
		wantError(s.T, err, apierrors.IsForbidden, "read-only mirror", "--provider-config")
	}

	forged := &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge", Labels: map[string]string{v1alpha1.LabelMirror: ""}}}
	_, err := providers.Create(s.Context(), forged, metav1.CreateOptions{})
	wantError(s.T, err, apierrors.IsForbidden, v1alpha1.LabelMirror)
	forged.Labels, forged.Status.Hosts = nil, []v1alpha1.ProviderHost{{Name: "a"}}
	created, err := providers.Create(s.Context(), forged, metav1.CreateOptions{})
	must(s.T, err)
	if len(created.Status.Hosts) > 0 {
		s.Errorf("it was created with the status %+v", created.Status)
	}
	wantError(s.T, c.patchProvider("edge", label(`"proxy"`)), apierrors.IsForbidden, v1alpha1.LabelMirror)
	wantError(s.T, c.patchProvider("edge", `{"status":{"default":true}}`, "status"), apierrors.IsForbidden, "status")
	wantError(s.T, c.patchProvider("edge", `{"spec":{"allow":{"ports":["9-1"]}}}`), apierrors.IsInvalid, "spec.allow.ports[0]")
}

func testAProviderWithBindingsIsNotDeleted(s *testNamespace, c *warnedClient) {
	other := s.server.newNamespace(s.T)
	c.addProvider("edge", v1alpha1.LBProviderSpec{})
	s.addBinding("elsewhere")
	s.addBinding("web", naming("edge"))
	other.addBinding("db", naming("edge"))
	for _, options := range []metav1.DeleteOptions{{}, {DryRun: []string{metav1.DryRunAll}}} {
		for _, err := range []error{
			c.LBProviders().Delete(s.Context(), "edge", options),
			c.LBProviders().DeleteCollection(s.Context(), options, metav1.ListOptions{LabelSelector: "!" + v1alpha1.LabelMirror}),
		} {
			wantError(s.T, err, apierrors.IsForbidden, "2 bindings", s.key("web"), other.key("db"))
		}
	}
	s.deleteBinding("web")
	other.deleteBinding("db")
	eventually(s.T, s.bindingGone("web"))
	eventually(s.T, other.bindingGone("db"))
	must(s.T, c.LBProviders().Delete(s.Context(), "edge", metav1.DeleteOptions{}))
}

func testAFinalizerDoesNotGetADeletionPastBindings(s *testNamespace, c *warnedClient) {
	const release = `{"metadata":{"finalizers":null}}`
	c.addProvider("edge", v1alpha1.LBProviderSpec{})
	must(s.T, c.patchProvider("edge", `{"metadata":{"finalizers":["example.com/keep"]}}`))
	must(s.T, c.LBProviders().Delete(s.Context(), "edge", metav1.DeleteOptions{}))
	s.addBinding("web", naming("edge"))
	wantError(s.T, c.patchProvider("edge", release), apierrors.IsForbidden, "1 binding (")
	s.deleteBinding("web")
	eventually(s.T, s.bindingGone("web"))
	must(s.T, c.patchProvider("edge", release))
	must(s.T, gone(c.LBProviders().Get(s.Context(), "edge", metav1.GetOptions{})))
}

func testTheDefaultFollowsAtOnce(s *testNamespace, c *warnedClient) {
	wantDefault := func(want string) {
		s.Helper()
		if got := c.tryBinding(s.name, "", nil); got != want {
			s.Errorf("the default is %s, want %s", got, want)
		}
	}
	wantDefault("proxy")
	c.addProvider("first", v1alpha1.LBProviderSpec{Default: true})
	wantDefault("first")
	c.wantWarning("")
	c.addProvider("second", v1alpha1.LBProviderSpec{Default: true})
	c.wantWarning("the older LBProvider first has it too")
	wantDefault("first")
	must(s.T, c.patchProvider("first", `{"spec":{"default":false}}`))
	wantDefault("second")
	must(s.T, c.LBProviders().Delete(s.Context(), "second", metav1.DeleteOptions{}))
	wantDefault("proxy")
}

func testABindingThatWillBeRefusedGetsAWarning(s *testNamespace, c *warnedClient) {
	c.addProvider("closed", v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{Namespaces: []string{}}})
	c.addProvider("edge", v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{
		NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"kubernetes.io/metadata.name": s.name}},
		Ports:             v1alpha1.AllowedPorts{intstr.FromInt32(80)}, Addresses: []string{"192.0.2.0/28"},
	}})
	port81 := func(spec *v1alpha1.LBBindingSpec) { spec.Ports[0].Port = 81 }
	for _, test := range []struct {
		namespace, provider string
		change              func(*v1alpha1.LBBindingSpec)
		want                string
	}{
		{s.name, "edge", nil, ""},
		{s.name, "fake", nil, ""},
		{s.name, "egde", nil, "no provider named egde; open to the namespace " + s.name + ": edge, fake, proxy"},
		{"other", "egde", nil, "open to the namespace other: fake, proxy"},
		{"other", "edge", nil, "edge may not be used from the namespace other"},
		{s.name, "closed", nil, "closed may not be used from the namespace"},
		{s.name, "edge", port81, "spec.ports: 81"},
		{s.name, "fake", port81, "spec.ports: 81"},
		{s.name, "edge", func(spec *v1alpha1.LBBindingSpec) { spec.Addresses = []string{"192.0.2.16"} }, "spec.addresses: 192.0.2.16"},
		{s.name, "", func(spec *v1alpha1.LBBindingSpec) { spec.Ports[0].Protocol = v1alpha1.ProtocolSCTP }, "carries only TCP"},
		{s.name, "edge", func(spec *v1alpha1.LBBindingSpec) { spec.PeerSelector, spec.NodeSelector = nil, spec.PeerSelector }, "has no Nodes"},
	} {
		c.tryBinding(test.namespace, test.provider, test.change)
		c.wantWarning(test.want)
	}

	// The write goes through, and the warning has the words of the leader's refusal.
	const refusal = "spec.ports: 81 is not among the ports that the provider fake allows, [80]"
	patch := func(body string) {
		_, err := c.LBBindings(s.name).Patch(s.Context(), "web", types.MergePatchType, []byte(body), metav1.PatchOptions{})
		must(s.T, err)
	}
	s.addBinding("web")
	patch(`{"spec":{"ports":[{"port":81}]}}`)
	c.wantWarning(refusal)
	eventually(s.T, s.bindingIs("web", "Accepted", "False/NotAllowed", refusal))
	patch(`{"metadata":{"labels":{"a":"b"}}}`)
	c.wantWarning("")
}

// A binding that slips past the check of a deletion must not be stuck: it waits for its provider, and can be deleted.
func testABindingMayRaceADeletion(s *testNamespace, c *warnedClient) {
	for round := range 5 {
		name := fmt.Sprint("race-", round)
		c.addProvider(name, v1alpha1.LBProviderSpec{})
		deleted := make(chan error)
		go func() {
			deleted <- s.server.client.PeeringV1alpha1().LBProviders().Delete(s.Context(), name, metav1.DeleteOptions{})
		}()
		s.addBinding(name, naming(name))
		if err := <-deleted; err != nil {
			wantError(s.T, err, apierrors.IsForbidden, "1 binding")
		} else {
			eventually(s.T, s.bindingIs(name, "Accepted", "False/UnknownProvider"))
			c.addProvider(name, v1alpha1.LBProviderSpec{})
		}
		eventually(s.T, s.bindingIs(name, "Ready", "False/NoHosts"))
		s.deleteBinding(name)
		eventually(s.T, s.bindingGone(name))
	}
}
