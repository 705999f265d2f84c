// Package listwatch shapes what informers load: which objects, and which of their fields.
package listwatch

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// ListFunc is the List method of a client for PeerEndpoints.
type ListFunc func(context.Context, metav1.ListOptions) (*v1alpha1.PeerEndpointList, error)

// PeersMatching narrows a client's List and Watch to selector.
func PeersMatching(selector labels.Selector, list ListFunc, follow cache.WatchFuncWithContext) cache.ListerWatcher {
	return listThenWatch{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector = selector.String()
			// An informer's first list takes any age, and so may lack peers that were acknowledged.
			// It must still come whole: after pages, the informer would relist at exactly its last
			// version, from which a restarted server cannot watch.
			if options.ResourceVersion == "0" {
				options.ResourceVersion, options.Limit = "", 0
			}
			return list(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector = selector.String()
			return follow(ctx, options)
		},
	}}
}

// listThenWatch turns streamed lists off. The fake client never completes one, and
// cannot be recognized through its methods.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }
