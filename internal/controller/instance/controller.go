// Package instance asks the cloud about each peer's instance (its virtual machine), and writes
// the answer to the peer's status.instance.
package instance

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	// workers is small because these calls share a cloud's rate limits with the calls for
	// balancers.
	workers     = 4
	maxPeriod   = time.Minute
	callTimeout = time.Minute
	byNode      = "instance/node"
)

// Config is what a Controller needs.
type Config struct {
	Client clientset.Interface
	Peers  peeringinformers.PeerEndpointInformer

	// Nodes is nil when there is no host cluster.
	Nodes coreinformers.NodeInformer

	Clouds []Cloud

	// Period is the time between lookups of one peer. Zero, or more than a minute, means a
	// minute.
	Period time.Duration
}

// Controller keeps status.instance current.
type Controller struct {
	Config
	queue worker.Queue

	mu sync.Mutex
	// recorded has, for each peer, the instance that its status is known to describe.
	recorded map[cache.ObjectName]instanceRef
}

// New registers with the informers, which the caller then starts.
func New(config Config) (*Controller, error) {
	config.Period = min(cmp.Or(config.Period, maxPeriod), maxPeriod)
	c := &Controller{
		Config:   config,
		queue:    worker.NewQueue("instance", min(time.Second, config.Period), config.Period),
		recorded: map[cache.ObjectName]instanceRef{},
	}
	peers := config.Peers.Informer()
	indexErr := peers.AddIndexers(cache.Indexers{byNode: func(object any) ([]string, error) {
		if spec := object.(*v1alpha1.PeerEndpoint).Spec; spec.ProviderID == "" && spec.NodeName != "" {
			return []string{spec.NodeName}, nil
		}
		return nil, nil
	}})
	_, peersErr := peers.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    c.enqueue,
		DeleteFunc: c.enqueue,
		UpdateFunc: func(before, after any) {
			if needsLookup(before.(*v1alpha1.PeerEndpoint), after.(*v1alpha1.PeerEndpoint)) {
				c.enqueue(after)
			}
		},
	})
	if err := errors.Join(indexErr, peersErr); err != nil || config.Nodes == nil {
		return c, err
	}
	_, err := config.Nodes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: c.enqueuePeersOnNode,
		UpdateFunc: func(before, after any) {
			if before.(*corev1.Node).Spec.ProviderID != after.(*corev1.Node).Spec.ProviderID {
				c.enqueuePeersOnNode(after)
			}
		},
	})
	return c, err
}

func needsLookup(before, after *v1alpha1.PeerEndpoint) bool {
	if before.UID != after.UID || before.Spec.ProviderID != after.Spec.ProviderID || before.Spec.NodeName != after.Spec.NodeName {
		return true
	}
	// A newly acquired lease suggests that an instance which was gone is running again.
	gone := after.Status.Instance != nil && after.Status.Instance.Gone
	return gone && after.Status.Lease != nil &&
		(before.Status.Lease == nil || !before.Status.Lease.AcquireTime.Equal(after.Status.Lease.AcquireTime))
}

func (c *Controller) enqueue(peer any) {
	if name, err := cache.DeletionHandlingObjectToName(peer); err == nil {
		c.queue.Add(name)
	}
}

func (c *Controller) enqueuePeersOnNode(node any) {
	// ByIndex fails only for an index that does not exist.
	peers, _ := c.Peers.Informer().GetIndexer().ByIndex(byNode, node.(*corev1.Node).Name)
	for _, peer := range peers {
		c.enqueue(peer)
	}
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	// Do not wait for the Nodes: peers with their own provider ID do not need the host cluster.
	worker.Run(ctx, c.queue, workers, c.work, c.Peers.Informer().HasSynced)
	return nil
}

func (c *Controller) work(ctx context.Context, name cache.ObjectName) error {
	err := c.sync(ctx, name)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Failed to look up a peer's instance", "peer", name)
	}
	return err
}
