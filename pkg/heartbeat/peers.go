package heartbeat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// Peers is a cache of the live peers of one namespace: those that are Ready.
// While the server is away it keeps what it last knew. The objects that it returns
// are shared, and must not be changed.
type Peers struct {
	namespace string
	store     cache.Store
}

// WatchPeers follows the peers that match selector until ctx ends. It returns once
// it has read them all, so a partial set is never seen.
func WatchPeers(ctx context.Context, client peeringclient.PeerEndpointsGetter, namespace string, selector labels.Selector) (*Peers, error) {
	if namespace == "" || selector == nil {
		return nil, errors.New("heartbeat: WatchPeers needs a namespace and a selector, such as labels.Everything()")
	}
	peers := client.PeerEndpoints(namespace)
	store, controller := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &v1alpha1.PeerEndpoint{},
		Handler:    cache.ResourceEventHandlerFuncs{},
		ListerWatcher: listThenWatch{&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				options.LabelSelector = selector.String()
				return peers.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.LabelSelector = selector.String()
				return peers.Watch(ctx, options)
			},
		}},
	})
	go controller.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), controller.HasSynced) {
		return nil, fmt.Errorf("listing the peers of namespace %s: %w", namespace, context.Cause(ctx))
	}
	return &Peers{namespace: namespace, store: store}, nil
}

// listThenWatch turns streamed lists off. The fake client never completes one, and
// cannot be recognized through a PeerEndpointsGetter.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

// List returns the live peers in order of name.
func (p *Peers) List() []*v1alpha1.PeerEndpoint {
	var peers []*v1alpha1.PeerEndpoint
	for _, item := range p.store.List() {
		if peer, ok := item.(*v1alpha1.PeerEndpoint); ok && live(peer) {
			peers = append(peers, peer)
		}
	}
	slices.SortFunc(peers, func(a, b *v1alpha1.PeerEndpoint) int { return strings.Compare(a.Name, b.Name) })
	return peers
}

// Get returns the peer of that name, if it is live.
func (p *Peers) Get(name string) (*v1alpha1.PeerEndpoint, bool) {
	item, _, _ := p.store.GetByKey(cache.NewObjectName(p.namespace, name).String()) // a store in memory never fails
	if peer, ok := item.(*v1alpha1.PeerEndpoint); ok && live(peer) {
		return peer, true
	}
	return nil, false
}

func live(peer *v1alpha1.PeerEndpoint) bool {
	return meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady)
}
