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
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Peers is a cache of the live peers of one namespace, which are those that are Ready. While the
// server is unreachable it keeps its last contents. The objects that it returns are shared, and
// must not be changed.
type Peers struct {
	store cache.Indexer
}

const byName = "name"

// WatchPeers watches the peers that match selector until ctx ends. It returns once it has a
// complete and current list of them. While the server or its etcd is unavailable, it waits.
func WatchPeers(ctx context.Context, client ListWatcher, selector labels.Selector) (*Peers, error) {
	if client == nil || selector == nil {
		return nil, errors.New("heartbeat: WatchPeers needs a client and a selector, such as labels.Everything()")
	}
	list := func(ctx context.Context, options metav1.ListOptions) (*v1alpha1.PeerEndpointList, error) {
		peers, err := client.List(ctx, options)
		return peers, httpproxy.Explain(err)
	}
	source := listwatch.PeersMatching(selector, list, client.Watch)
	informer := cache.NewSharedIndexInformer(source, &v1alpha1.PeerEndpoint{}, 0, cache.Indexers{
		byName: func(item any) ([]string, error) { return []string{item.(*v1alpha1.PeerEndpoint).Name}, nil },
	})
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return nil, fmt.Errorf("listing the peers: %w", context.Cause(ctx))
	}
	return &Peers{store: informer.GetIndexer()}, nil
}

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
	items, _ := p.store.ByIndex(byName, name) // fails only for an unknown index
	for _, item := range items {
		if peer, ok := item.(*v1alpha1.PeerEndpoint); ok && live(peer) {
			return peer, true
		}
	}
	return nil, false
}

func live(peer *v1alpha1.PeerEndpoint) bool {
	return meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady)
}
