//go:build !providerless

package aws

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestOnlyListenersThatUpstreamCannotMoveAreReplaced(t *testing.T) {
	listeners := []listener{{port: 80, backendPort: 1}, {port: 81, backendPort: 2}}
	for name, test := range map[string]struct {
		missing []corev1.ServicePort
		want    []listener
	}{
		"to a free port":   {[]corev1.ServicePort{{Port: 80, NodePort: 3}}, nil},
		"to a port in use": {[]corev1.ServicePort{{Port: 80, NodePort: 2}}, listeners[:1]},
		"swapped":          {[]corev1.ServicePort{{Port: 80, NodePort: 2}, {Port: 81, NodePort: 1}}, listeners},
		"not listed yet":   {[]corev1.ServicePort{{Port: 82, NodePort: 1}}, nil},
	} {
		if got := stuckListeners(listeners, test.missing); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
