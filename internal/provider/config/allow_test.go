package config

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/portrange"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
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

func FuzzAValidPortRangeIsWithinBounds(f *testing.F) {
	for _, seed := range []string{"443", "1024 - 9999", "0", "9-1", "1-65536", "-"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if low, high, ok := portrange.Parse(text); ok && (low < 1 || low > high || high > 65535) {
			t.Errorf("%q is read as %d to %d", text, low, high)
		}
	})
}
