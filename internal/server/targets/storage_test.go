package targets

import (
	"context"
	"errors"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

var errUnfilled = apierrors.NewTooManyRequests("storage is (re)initializing", 1)

// unfilledCache has a binding, and refuses lists as the watch cache does until it is filled.
type unfilledCache struct{ rest.Lister }

func (unfilledCache) Get(context.Context, string, *metav1.GetOptions) (runtime.Object, error) {
	return &peering.LBBinding{Spec: peering.LBBindingSpec{PeerSelector: &metav1.LabelSelector{}}}, nil
}

func (unfilledCache) List(context.Context, *metainternalversion.ListOptions) (runtime.Object, error) {
	return nil, errUnfilled
}

// Prometheus keeps its targets after an error, and drops them all after an empty list.
func TestAFailedReadIsNotAnEmptyList(t *testing.T) {
	groups, err := Storage{Bindings: unfilledCache{}, Peers: unfilledCache{}}.list(t.Context(), "db", "")
	if !errors.Is(err, errUnfilled) {
		t.Errorf("got %v and the error %v", groups, err)
	}
}
