package listwatch

import (
	"context"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestTheFirstListIsConsistentAndUnpaginated(t *testing.T) {
	list := func(_ context.Context, options metav1.ListOptions) (*v1alpha1.PeerEndpointList, error) {
		if options.Limit != 0 {
			t.Errorf("the first list asks for pages of %d", options.Limit)
		}
		if options.ResourceVersion == "0" {
			return &v1alpha1.PeerEndpointList{}, nil
		}
		return &v1alpha1.PeerEndpointList{Items: []v1alpha1.PeerEndpoint{{ObjectMeta: metav1.ObjectMeta{Name: "new"}}}}, nil
	}
	watchFunc := func(context.Context, metav1.ListOptions) (watch.Interface, error) { return watch.NewFake(), nil }
	informer := cache.NewSharedInformer(PeersMatching(labels.Everything(), list, watchFunc), &v1alpha1.PeerEndpoint{}, 0)
	go informer.RunWithContext(t.Context())
	cache.WaitForCacheSync(t.Context().Done(), informer.HasSynced)
	if got := informer.GetStore().ListKeys(); len(got) != 1 {
		t.Errorf("the informer has %q", got)
	}
}
