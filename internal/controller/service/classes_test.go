package service

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func withClass(name, class string) *v1alpha1.LBProvider {
	return &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.LBProviderSpec{LoadBalancerClass: class}}
}

func TestAClassChoosesTheProviderOfNewServicesOnly(t *testing.T) {
	for name, test := range map[string]struct {
		flag      string
		providers []*v1alpha1.LBProvider
		// wantProvider is for a new Service, and wantWarning for one whose balancer is with "edge".
		wantProvider, wantWarning string
	}{
		"the flag alone":          {class, nil, "", ""},
		"an LBProvider":           {"", []*v1alpha1.LBProvider{withClass("edge", class)}, "edge", ""},
		"an LBProvider over flag": {class, []*v1alpha1.LBProvider{withClass("edge", class)}, "edge", ""},
		"moved":                   {"", []*v1alpha1.LBProvider{withClass("edge", ""), withClass("core", class)}, "core", "now belongs to the provider core"},
		"removed":                 {"", []*v1alpha1.LBProvider{withClass("edge", "")}, "", "No provider has the class"},
	} {
		config := &Config{Class: test.flag, File: &providerconfig.Configuration{Providers: []providerconfig.Entry{{Name: "file"}}}}
		scope, binding := config.scopeWith(test.providers), bindingFor(t, healthyService())
		binding.Spec.Provider = "edge"
		if got, err := scope.providerFor(healthyService()); got != test.wantProvider || err != nil {
			t.Errorf("%s: got the provider %q and %v, want %q", name, got, err, test.wantProvider)
		}
		if got := scope.providerWarnings(healthyService(), binding); (got == nil) != (test.wantWarning == "") || !strings.Contains(fmt.Sprint(got), test.wantWarning) {
			t.Errorf("%s: got the warning %q, want %q", name, got, test.wantWarning)
		}
	}
}

func TestAServiceOfAMirroredProviderIsHandedOver(t *testing.T) {
	mirror, binding := withClass("aws", ""), bindingFor(t, healthyService())
	mirror.Labels, binding.Spec.Provider = map[string]string{v1alpha1.LabelMirror: "cloud"}, "aws"
	config := &Config{File: &providerconfig.Configuration{Providers: []providerconfig.Entry{{Name: "aws"}}}}
	if got := config.scopeWith([]*v1alpha1.LBProvider{mirror}).decide(healthyService(), binding, false); got != stepHandOver {
		t.Errorf("got step %d", got)
	}
}
