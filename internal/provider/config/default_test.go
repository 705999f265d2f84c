package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/dns"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// claiming returns an LBProvider that asks to be the default, and for the class "c".
func claiming(name string, created int64) *v1alpha1.LBProvider {
	return &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.Unix(created, 0)},
		Spec:       v1alpha1.LBProviderSpec{Default: true, LoadBalancerClass: "c"},
	}
}

func TestWhoGetsTheDefaultAndAClass(t *testing.T) {
	type world struct {
		Configuration
		older, newer *v1alpha1.LBProvider
	}
	noClaims := func(w *world) { w.older.Spec, w.newer.Spec = v1alpha1.LBProviderSpec{}, v1alpha1.LBProviderSpec{} }
	for name, test := range map[string]struct {
		edit                   func(*world)
		wantDefault, wantClass string
	}{
		"the oldest":                  {func(*world) {}, "older", "older"},
		"the first name in a second":  {func(w *world) { w.newer.CreationTimestamp = w.older.CreationTimestamp }, "newer", "newer"},
		"the file's named default":    {func(w *world) { w.Default = "file" }, "file", "older"},
		"the file's only provider":    {noClaims, "file", ""},
		"none of the file's two":      {func(w *world) { noClaims(w); w.Providers = append(w.Providers, Entry{Name: "second"}) }, "", ""},
		"not one that the file hides": {func(w *world) { w.Providers[0].Name = "older" }, "newer", "newer"},
		"not a mirror":                {func(w *world) { w.older.Labels = map[string]string{v1alpha1.LabelMirror: "proxy"} }, "newer", "newer"},
		"a default on its way out of the file": {func(w *world) {
			w.older.Labels, w.older.Spec = map[string]string{v1alpha1.LabelMirror: "remote"}, v1alpha1.LBProviderSpec{}
			w.older.Status = v1alpha1.LBProviderStatus{Default: true, Hosts: []v1alpha1.ProviderHost{{Name: "lb-1"}}}
		}, "older", "newer"},
		"not one being deleted": {func(w *world) { w.older.DeletionTimestamp = new(metav1.Now()) }, "newer", "newer"},
	} {
		w := &world{Configuration{Providers: []Entry{{Name: "file"}}}, claiming("older", 1), claiming("newer", 2)}
		test.edit(w)
		for _, objects := range [][]*v1alpha1.LBProvider{{w.older, w.newer}, {w.newer, w.older}} {
			given := slices.Clone(objects)
			if got, class := w.DefaultProvider(given), w.ProvidersByClass(given)["c"]; got != test.wantDefault || class != test.wantClass {
				t.Errorf("%s: the default is %q and the class is of %q, want %q and %q", name, got, class, test.wantDefault, test.wantClass)
			}
			if !slices.Equal(given, objects) {
				t.Errorf("%s: the caller's list was changed", name)
			}
		}
	}
}

func TestAnLBProviderMendsADefaultThatCannotServeServices(t *testing.T) {
	for want, entries := range map[string][]Entry{
		"dns, gives no external address":  {{Name: "dns", Service: &service.Config{}}},
		"zone, gives no external address": {{Name: "zone", DNS: &dns.Config{}}},
		"allow.nodeSelector: false":       {{Name: "peers", Allow: Allow{NodeSelector: new(false)}}},
		"no default provider":             {{Name: "a"}, {Name: "b"}},
	} {
		file := &Configuration{Providers: entries}
		if err := file.CheckDefaultForServices(nil); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if err := file.CheckDefaultForServices([]*v1alpha1.LBProvider{claiming("edge", 1)}); err != nil {
			t.Errorf("with an LBProvider: %v", err)
		}
	}
}
