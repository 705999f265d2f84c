// Package flap finds the peers that flap, and marks them with status.flapping. It runs on the leader.
// A peer "falls" when it goes from Ready to not ready unplanned, and is "steady" while it is Ready and does not flap.
//
// The mark only asks for a delay. Whoever would record that the peer is ready again waits that long
// first: for heartbeats, that is the damper in pkg/registry/peerendpoint, on every replica.
// For probes it is the liveness controller.
package flap

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	workers      = 4
	writeTimeout = 15 * time.Second
)

// Config is what a Controller needs.
type Config struct {
	// Client must be the loopback client.
	Client clientset.Interface
	Peers  peeringinformers.PeerEndpointInformer
	// Bindings is nil if the server does not serve them.
	Bindings peeringinformers.LBBindingInformer
}

// Controller runs for one term of leadership. The next term needs a new one.
type Controller struct {
	client clientset.Interface
	queue  worker.Queue
	synced []cache.InformerSynced

	mu         sync.Mutex
	namespaces map[string]*tracker
}

// New registers with the informers, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{client: config.Client, queue: worker.NewQueue("flap", 20*time.Millisecond, 2*time.Second), namespaces: map[string]*tracker{}}
	putPeer := func(t *tracker, peer *v1alpha1.PeerEndpoint) { t.putPeer(peer, time.Now()) }
	err := follow(c, config.Peers.Informer(), putPeer, (*tracker).removePeer)
	if err == nil && config.Bindings != nil {
		err = follow(c, config.Bindings.Informer(), (*tracker).putBinding, (*tracker).removeBinding)
	}
	return c, err
}

// follow hands an informer's objects to the trackers of their namespaces.
func follow[T cache.Object](c *Controller, informer cache.SharedIndexInformer, put func(*tracker, T), remove func(*tracker, string)) error {
	changed := func(object T) { c.inNamespace(object.GetNamespace(), func(t *tracker) { put(t, object) }) }
	registration, err := cache.NewTypedSharedIndexInformer[T](informer).AddTypedEventHandler(cache.TypedResourceEventHandlerFuncs[T]{
		AddFunc:    changed,
		UpdateFunc: func(_, object T) { changed(object) },
		DeleteFunc: func(deleted cache.DeletedObject[T]) {
			key := deleted.GetObjectName()
			c.inNamespace(key.Namespace, func(t *tracker) { remove(t, key.Name) })
		},
	})
	if err == nil {
		c.synced = append(c.synced, registration.HasSynced)
	}
	return err
}

// inNamespace calls use under the lock.
func (c *Controller) inNamespace(namespace string, use func(*tracker)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.namespaces[namespace]
	if t == nil {
		t = newTracker(func(peer string) { c.queue.Add(cache.NewObjectName(namespace, peer)) })
		c.namespaces[namespace] = t
	}
	if use(t); t.isEmpty() {
		delete(c.namespaces, namespace)
	}
}

// Run works until ctx ends, and returns once its workers have stopped.
func (c *Controller) Run(ctx context.Context) error {
	worker.Run(ctx, c.queue, workers, c.sync, c.synced...)
	return nil
}

func (c *Controller) sync(ctx context.Context, key cache.ObjectName) error {
	var d decision
	c.inNamespace(key.Namespace, func(t *tracker) { d = t.decide(key.Name, time.Now()) })
	if !d.recheckAt.IsZero() {
		c.queue.AddAfter(key, time.Until(d.recheckAt))
	}
	if d.peer == nil || equality.Semantic.DeepEqual(d.mark, d.peer.Status.Flapping) {
		return nil
	}
	logger := klog.FromContext(ctx).WithValues("peer", key)
	switch err := c.writeMark(ctx, key, d.mark); {
	case apierrors.IsNotFound(err), errors.Is(err, context.Canceled):
	case err != nil:
		logger.Error(err, "Cannot record whether a peer is flapping")
		return err
	case d.mark != nil:
		logger.Info("Delaying the return of a flapping peer", "delaySeconds", d.mark.DelaySeconds)
	case d.neededBy != "":
		logger.Info("No longer delaying a flapping peer, since a binding has no steady backend", "binding", klog.KRef(key.Namespace, d.neededBy))
	default:
		logger.Info("No longer delaying a peer that was flapping")
	}
	return nil
}

// writeMark patches, because an update could lose every race against a peer that flaps fast. If the
// peer has changed meanwhile, it is decided again, and that corrects the mark.
func (c *Controller) writeMark(ctx context.Context, key cache.ObjectName, mark *v1alpha1.FlappingStatus) error {
	patch, err := json.Marshal(map[string]map[string]*v1alpha1.FlappingStatus{"status": {"flapping": mark}})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err = c.client.PeeringV1alpha1().PeerEndpoints(key.Namespace).Patch(ctx, key.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	return err
}
