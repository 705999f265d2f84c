package service

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	serviceprovider "github.com/peer-apiserver/peer-apiserver/internal/provider/service"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
)

func withPool(name, class string) *v1alpha1.LBProvider {
	provider := withClass(name, class)
	provider.Spec.Addresses = []string{"192.0.2.100-192.0.2.120"}
	return provider
}

// ensurer runs Controller.ensure for one Service, as often as a test edits that or the providers.
type ensurer struct {
	*Controller
	service   *corev1.Service
	providers []*v1alpha1.LBProvider
	binding   *v1alpha1.LBBinding
	recorder  *record.FakeRecorder
}

func newEnsurer(providers ...*v1alpha1.LBProvider) *ensurer {
	recorder := record.NewFakeRecorder(100)
	return &ensurer{service: healthyService(), providers: providers, recorder: recorder, Controller: &Controller{
		Config: Config{Client: fake.NewSimpleClientset(), File: &providerconfig.Configuration{}},
		events: recorder, states: map[cache.ObjectName]*serviceState{},
	}}
}

// run updates e.binding, and returns the Warning Events, one on a line.
func (e *ensurer) run(t *testing.T) (warnings string) {
	t.Helper()
	err := e.ensure(t.Context(), e.scopeWith(e.providers), e.service, e.binding)
	if err == nil {
		e.binding, err = e.Client.PeeringV1alpha1().LBBindings(e.service.Namespace).Get(t.Context(), bindingPrefix+e.service.Name, metav1.GetOptions{})
	}
	if err != nil {
		t.Fatal(err)
	}
	for len(e.recorder.Events) > 0 {
		if warning, ok := strings.CutPrefix(<-e.recorder.Events, corev1.EventTypeWarning+" "); ok {
			warnings += warning + "\n"
		}
	}
	return warnings
}

func TestNodesAreCheckedWhileTheProviderHasAPool(t *testing.T) {
	e := newEnsurer(withPool("edge", class))
	e.run(t)
	check := e.binding.Spec.HealthCheck
	if check == nil {
		t.Fatal("the binding has no check, so a dead Node would stay in the balancer")
	}
	if get := check.HTTPGet; get.Port.IntVal != 10256 || get.Path != "/healthz" {
		t.Errorf("the check is %+v, want kube-proxy's", get)
	}

	e.providers = []*v1alpha1.LBProvider{withClass("edge", class)}
	if e.run(t); e.binding.Spec.HealthCheck != nil {
		t.Error("the check outlasts the pool")
	}
	e.providers = []*v1alpha1.LBProvider{withPool("edge", class)}
	if e.run(t); e.binding.Spec.HealthCheck == nil {
		t.Error("a new pool brings no check")
	}
	if !claimsDiffer(withClass("edge", class), withPool("edge", class)) {
		t.Error("a new pool wakes no Service")
	}
}

func TestTheDefaultCheckGivesWayToEveryChoice(t *testing.T) {
	check := func(value string) func(*ensurer) {
		return func(e *ensurer) { e.service.Annotations = map[string]string{v1alpha1.AnnotationHealthCheck: value} }
	}
	for name, test := range map[string]struct {
		edit                   func(*ensurer)
		wantCheck, wantDefault bool
	}{
		"no choice":            {func(*ensurer) {}, true, true},
		"turned off":           {check("none"), false, false},
		"chosen":               {check("{httpGet: {port: 10256, path: /healthz}}"), true, false},
		"chosen, with no pool": {func(e *ensurer) { check("{}")(e); e.providers[0].Spec.Addresses = nil }, true, false},
		"Local":                {func(e *ensurer) { e.service.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal }, false, false},
		"the default provider's pool": {func(e *ensurer) {
			e.Class, e.providers[0].Spec.LoadBalancerClass, e.providers[0].Spec.Default = class, "", true
		}, true, true},
		"the pool of an LBProvider whose name the file has": {func(e *ensurer) {
			e.Class, e.File.Providers = class, []providerconfig.Entry{{Name: "edge"}}
		}, false, false},
	} {
		e := newEnsurer(withPool("edge", class))
		test.edit(e)
		e.run(t)
		if spec := e.binding.Spec; (spec.HealthCheck != nil) != test.wantCheck || spec.Service.DefaultHealthCheck != test.wantDefault {
			t.Errorf("%s: got the check %v, and defaultHealthCheck %v", name, spec.HealthCheck, spec.Service.DefaultHealthCheck)
		}
	}
}

func TestAPoolRefusesALoadBalancerIPOfAnotherFamily(t *testing.T) {
	e := newEnsurer(withPool("edge", class))
	e.service.Spec.IPFamilies, e.service.Spec.LoadBalancerIP = []corev1.IPFamily{corev1.IPv6Protocol}, "192.0.2.100"
	if err := e.ensure(t.Context(), e.scopeWith(e.providers), e.service, nil); err == nil || !strings.Contains(err.Error(), "spec.loadBalancerIP: 192.0.2.100 is an IPv4") {
		t.Errorf("got %v", err)
	}
}

func TestTheAnnotationChoosesAProviderOnce(t *testing.T) {
	e := newEnsurer(withClass("edge", class), withPool("core", ""))
	for _, step := range []struct{ annotation, wantWarning string }{
		{"core", ""},
		{"edge", `LoadBalancerProviderChanged The annotation peering.peer-apiserver.io/provider now names "edge". The load balancer stays with core`},
		{"edge", ""},
		{"", "LoadBalancerProviderChanged The annotation peering.peer-apiserver.io/provider is gone"},
		{"core", ""},
	} {
		e.service.Annotations = map[string]string{v1alpha1.AnnotationProvider: step.annotation}
		if got := e.run(t); (got == "") != (step.wantWarning == "") || !strings.HasPrefix(got, step.wantWarning) {
			t.Errorf("with %q, got the warnings %q, want %q", step.annotation, got, step.wantWarning)
		}
		if spec := e.binding.Spec; spec.Provider != "core" || !spec.Service.DefaultHealthCheck {
			t.Errorf("with %q, the binding has the provider %q and the check %v", step.annotation, spec.Provider, spec.HealthCheck)
		}
	}
}

func TestTheAnnotationMayNameAFilesProviderThatIsOpenToServices(t *testing.T) {
	file := &providerconfig.Configuration{Default: "main", Providers: []providerconfig.Entry{
		{Name: "main"}, {Name: "open", Allow: providerconfig.Allow{NodeSelector: new(true)}},
	}}
	for _, entry := range file.Providers {
		if err := (&Config{File: file}).scopeWith(nil).checkProvider(entry.Name); err != nil {
			t.Error(err)
		}
	}
}

func TestAProviderThatCannotServeGetsNoBinding(t *testing.T) {
	for name, want := range map[string]string{"typo": `no provider named "typo"`, "dns": "no external address", "private": "allow.nodeSelector: true"} {
		e := newEnsurer(withClass("edge", class))
		e.File.Providers = []providerconfig.Entry{{Name: "dns", Service: &serviceprovider.Config{}}, {Name: "private"}}
		e.service.Annotations = map[string]string{v1alpha1.AnnotationProvider: name}
		err := e.ensure(t.Context(), e.scopeWith(e.providers), e.service, nil)
		if err == nil || !strings.Contains(err.Error(), v1alpha1.AnnotationProvider) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with the annotation and %q", name, err, want)
		}
		if writes := e.Client.(*fake.Clientset).Actions(); len(writes) > 0 {
			t.Errorf("%s: got the calls %v", name, writes)
		}
	}
}

func TestAnAnnotationWithNoEffectIsNamedOnce(t *testing.T) {
	e := newEnsurer(withClass("edge", class))
	e.service.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	e.service.Annotations = map[string]string{v1alpha1.GroupName + "/proxy": "true", v1alpha1.AnnotationHealthCheck: "{}", "example.com/proxy": "true"}
	got := e.run(t)
	for _, want := range []string{"UnknownAnnotation Ignoring peering.peer-apiserver.io/proxy. ", "IgnoredAnnotation Ignoring peering.peer-apiserver.io/health-check. "} {
		if !strings.Contains(got, want) {
			t.Errorf("got the warnings %q, want %q", got, want)
		}
	}
	if spec := e.binding.Spec; spec.HealthCheck != nil || len(spec.Parameters) != 1 {
		t.Errorf("the binding has the check %v and the parameters %v", spec.HealthCheck, spec.Parameters)
	}
	if again := e.run(t); again != "" {
		t.Errorf("the next sync warns again: %s", again)
	}
}
