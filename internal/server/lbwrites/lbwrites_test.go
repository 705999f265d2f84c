package lbwrites

import (
	"context"
	"errors"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func uncachedNamespace(string) (labels.Set, error) { return nil, errors.New("not cached") }

func aggregated() *Providers {
	return &Providers{
		File:   &providerconfig.Configuration{Providers: []providerconfig.Entry{{Name: "file"}}},
		Opened: map[string]*providerconfig.Provider{"file": {}}, NamespaceLabels: uncachedNamespace,
	}
}

func TestASettingWithNoEffectIsNamed(t *testing.T) {
	type world struct {
		*Providers
		written, older *v1alpha1.LBProvider
	}
	for want, edit := range map[string]func(world){
		"":                                       func(world) {},
		"also has a provider named file":         func(w world) { w.written.Name = "file" },
		"names file as the default":              func(w world) { w.File.Default = "file" },
		"older LBProvider core has it too":       func(w world) { w.older.Spec.Default = true },
		"older LBProvider core has the class c":  func(w world) { w.older.Spec.LoadBalancerClass = "c" },
		"a standalone server has no Services":    func(w world) { w.NamespaceLabels = nil },
		"Service of the class c will be refused": func(w world) { w.written.Spec.Allow.NodeSelector = new(false) },
	} {
		w := world{aggregated(), &v1alpha1.LBProvider{
			ObjectMeta: metav1.ObjectMeta{Name: "edge", CreationTimestamp: metav1.Unix(2, 0)},
			Spec:       v1alpha1.LBProviderSpec{Default: true, LoadBalancerClass: "c"},
		}, &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "core", CreationTimestamp: metav1.Unix(1, 0)}}}
		edit(w)
		got := w.ineffective(w.written, []*v1alpha1.LBProvider{w.written, w.older})
		if len(got) != min(len(want), 1) || !strings.Contains(strings.Join(got, ""), want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestUnknownLabelsHideNoOtherRefusalAndCauseNone(t *testing.T) {
	edge := &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Spec: v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{
		NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"tier": "gold"}}, Ports: v1alpha1.AllowedPorts{},
	}}}
	allow := aggregated().allowLists("new", []*v1alpha1.LBProvider{edge})["edge"]
	refusal := asRefusal(allow.Check("new", &v1alpha1.LBBindingSpec{Ports: []v1alpha1.BindingPort{{Port: 80}}}))
	if refusal == nil || !strings.HasPrefix(refusal.Message, "spec.ports") {
		t.Errorf("got %v", refusal)
	}
}

func TestAMirrorCountsWhileTheLeaderHasItsProvider(t *testing.T) {
	for reason, want := range map[string]bool{v1alpha1.ReasonReady: true, v1alpha1.ReasonNotConfigured: false} {
		mirror := &v1alpha1.LBProvider{
			ObjectMeta: metav1.ObjectMeta{Name: "edge", Labels: map[string]string{v1alpha1.LabelMirror: "remote"}},
			Status:     v1alpha1.LBProviderStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Reason: reason}}},
		}
		if _, known := aggregated().allowLists("team", []*v1alpha1.LBProvider{mirror})["edge"]; known != want {
			t.Errorf("with the reason %s, known is %v", reason, known)
		}
	}
}

type failingLister struct{ rest.Lister }

func (failingLister) List(context.Context, *metainternalversion.ListOptions) (runtime.Object, error) {
	return nil, errors.New("etcd is away")
}

func TestAFailedListIsNotTakenForAnEmptyOne(t *testing.T) {
	p := aggregated()
	p.Objects = failingLister{}
	if name, err := p.Default(t.Context()); !apierrors.IsServiceUnavailable(err) {
		t.Errorf("got the default %q and %v", name, err)
	}
	if got := p.WarningsForBinding(t.Context(), &peering.LBBinding{Spec: peering.LBBindingSpec{Provider: "edge"}}); got != nil {
		t.Errorf("got the warnings %q", got)
	}
	p.File.Default = "file"
	if name, err := p.Default(t.Context()); name != "file" || err != nil {
		t.Errorf("with a named default, got %q and %v", name, err)
	}
}
