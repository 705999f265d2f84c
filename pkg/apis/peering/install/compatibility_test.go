package install

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/apitesting/roundtrip"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// testdata/HEAD has each kind with every field set, and each testdata/v* has the
// same as a release stored it. Those must read and write back unchanged for good.
func TestReleasedEncodingsOpenWhole(t *testing.T) {
	scheme := runtime.NewScheme()
	Install(scheme)
	options := roundtrip.NewCompatibilityTestOptions(scheme)
	version := v1alpha1.SchemeGroupVersion
	options.Kinds = []schema.GroupVersionKind{version.WithKind("PeerEndpoint"), version.WithKind("LBBinding"), version.WithKind("PeerLease")}
	options.Complete(t).Run(t)
}
