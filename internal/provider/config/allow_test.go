package config

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAllowNamesWhatItForbids(t *testing.T) {
	spec := &v1alpha1.LBBindingSpec{
		NodeSelector: &metav1.LabelSelector{},
		Ports:        []v1alpha1.BindingPort{{Port: 443}, {Port: 9999}},
		Addresses:    []string{"::ffff:192.0.2.1"},
		Parameters:   map[string]string{"service.beta.kubernetes.io/type": "x"},
	}
	for _, test := range []struct {
		allow Allow
		want  string
	}{
		{Allow{}, ""},
		{Allow{
			Namespaces: []string{"a", "ns"}, Ports: []PortRange{"443", "1024-9999"}, Addresses: []string{"192.0.2.0/24"},
			Parameters: []string{"service.beta.*"}, NodeSelector: new(true),
		}, ""},
		{Allow{Namespaces: []string{}}, "namespace ns"},
		{Allow{Ports: []PortRange{"443", "1024-9998"}}, "spec.ports: 9999"},
		{Allow{Addresses: []string{"198.51.100.0/24"}}, "spec.addresses: 192.0.2.1"},
		{Allow{Parameters: []string{"service.beta"}}, "spec.parameters: service.beta.kubernetes.io/type"},
		{Allow{Parameters: []string{}}, "spec.parameters"},
		{Allow{NodeSelector: new(false)}, "spec.nodeSelector"},
	} {
		err := test.allow.Check("ns", spec)
		if test.want == "" && err != nil || test.want != "" && (err == nil || !strings.Contains(err.Error(), test.want)) {
			t.Errorf("%+v: got %v, want %q", test.allow, err, test.want)
		}
	}
}

func TestANamespaceMustMatchTheListAndTheSelector(t *testing.T) {
	selecting := func(key, value string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
	}
	gold := func(string) (labels.Set, error) { return labels.Set{"tier": "gold"}, nil }
	unknown := func(string) (labels.Set, error) { return nil, errors.New("not cached") }
	for name, test := range map[string]struct {
		allow  v1alpha1.ProviderAllow
		labels NamespaceLabels
		want   string
	}{
		"matching":                {v1alpha1.ProviderAllow{NamespaceSelector: selecting("tier", "gold")}, gold, "allowed"},
		"not matching":            {v1alpha1.ProviderAllow{NamespaceSelector: selecting("tier", "free")}, gold, "refused"},
		"matching but not listed": {v1alpha1.ProviderAllow{NamespaceSelector: selecting("tier", "gold"), Namespaces: []string{"other"}}, gold, "refused"},
		"standalone, by name":     {v1alpha1.ProviderAllow{NamespaceSelector: selecting(corev1.LabelMetadataName, "ns")}, nil, "allowed"},
		"standalone, by label":    {v1alpha1.ProviderAllow{NamespaceSelector: selecting("tier", "gold")}, nil, "refused"},
		"unknown labels":          {v1alpha1.ProviderAllow{NamespaceSelector: selecting("tier", "gold")}, unknown, "failed"},
		"labels not needed":       {v1alpha1.ProviderAllow{NamespaceSelector: &metav1.LabelSelector{}}, unknown, "allowed"},
	} {
		allow, got := AllowFromAPI(&test.allow, test.labels), "allowed"
		if err := allow.Check("ns", &v1alpha1.LBBindingSpec{}); errors.As(err, new(*provider.RefusedError)) {
			got = "refused"
		} else if err != nil {
			got = "failed"
		}
		if got != test.want {
			t.Errorf("%s: %s, want %s", name, got, test.want)
		}
	}
}

func TestAnAllowListIsTheSameAfterItsMirror(t *testing.T) {
	for _, want := range []Allow{
		{},
		{Namespaces: []string{}, Ports: []PortRange{}, Addresses: []string{}, Parameters: []string{}},
		{Namespaces: []string{"a"}, Ports: []PortRange{"443", "1024 - 9999"}, Addresses: []string{"192.0.2.0/24"}, Parameters: []string{"*"}, NodeSelector: new(false)},
		{NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"tier": "gold"}}},
	} {
		if diff := cmp.Diff(want, AllowFromAPI(new(want.ToAPI()), nil)); diff != "" {
			t.Error(diff)
		}
	}
}
