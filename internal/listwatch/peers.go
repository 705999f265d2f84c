// Package listwatch limits what informers load: which objects, and which of their fields.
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
func PeersMatching(selector labels.Selector, list ListFunc, watchFunc cache.WatchFuncWithContext) cache.ListerWatcher {
	return listThenWatch{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector = selector.String()
			// An informer first lists at resourceVersion 0, which a stale cache may answer without
			// peers whose creation has already succeeded. Ask for a consistent list, and for one
			// without pages. After a paginated list the informer would relist at exactly its last
			// resourceVersion, from which a restarted server cannot start a watch.
			if options.ResourceVersion == "0" {
				options.ResourceVersion, options.Limit = "", 0
			}
			return list(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector = selector.String()
			return watchFunc(ctx, options)
		},
	}}
}

// listThenWatch turns off client-go's WatchList, which streams the first list over a watch. The
// fake clientset never completes such a list, and cannot be told from a real client here, where
// only its List and Watch are known.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }
