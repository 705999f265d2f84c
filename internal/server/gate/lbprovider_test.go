package gate

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestAnLBProviderIsAFeatureUnlessItIsAMirror(t *testing.T) {
	joined := &peering.LBProvider{}
	mirror := &peering.LBProvider{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{v1alpha1.LabelMirror: "remote"}}}
	for name, test := range map[string]struct {
		object, old runtime.Object
		want        int
	}{
		"a new one":             {joined, nil, 1},
		"an edit":               {joined, joined, 0},
		"a new mirror":          {mirror, nil, 0},
		"one that was mirrored": {joined, mirror, 1},
	} {
		if got := len(newlyUsed(test.object, test.old)); got != test.want {
			t.Errorf("%s chooses %d features, want %d", name, got, test.want)
		}
	}
}
