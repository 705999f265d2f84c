// Package liveness writes lease expiries and probe results into peers' status, and deletes the
// peers whose lease policy asks for it. It runs on the leader.
//
// A lease lapses when its last key leaves etcd. It expires when this controller records
// that by setting status.lease.endTime. Normally one follows the other at once. But if an outage, an
// overload or a lost replica may have kept the heartbeats out, the expiry is held for a time in which
// the holder can renew.
package liveness

import (
	"context"
	"crypto/tls"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
	listers "github.com/peer-apiserver/peer-apiserver/pkg/generated/listers/peering/v1alpha1"
)

const (
	workers     = 16
	syncTimeout = 15 * time.Second
	byUID       = "liveness/uid"
)

// Config is what a Controller needs.
type Config struct {
	// Client must be the loopback client.
	Client  clientset.Interface
	Peers   peeringinformers.PeerEndpointInformer
	Leases  *lease.Store
	Metrics *Metrics
	// Overloaded reports whether this replica is. The others say so through Leases.
	Overloaded func() bool

	// EtcdMemberAway reports whether a member of etcd does not work, or has only just come back.
	EtcdMemberAway func() bool
	// KeepsLostPeer reports whether a binding still needs an expired peer, which must
	// then not be deleted yet.
	KeepsLostPeer func(*v1alpha1.PeerEndpoint) bool
	// ProbeCertificate, if set, supplies the client certificate of HTTPS probes.
	ProbeCertificate func() *tls.Certificate
}

// Controller runs for one term of leadership. The next term needs a new one.
type Controller struct {
	config  Config
	queue   worker.Queue
	peers   cache.TypedIndexer[*v1alpha1.PeerEndpoint]
	lister  listers.PeerEndpointLister
	synced  cache.InformerSynced
	outages *outageTracker
	lapses  *lapseTracker
	// replicaOverloaded is true while any replica says so in etcd.
	replicaOverloaded atomic.Bool
	// running counts the goroutines of the probes and the watches.
	running sync.WaitGroup

	mu     sync.Mutex
	probes map[cache.ObjectName]*runningProbe
}

// New registers with the informer, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		config:  config,
		queue:   worker.NewQueue("liveness", 20*time.Millisecond, 2*time.Second),
		lister:  config.Peers.Lister(),
		outages: &outageTracker{},
		probes:  map[cache.ObjectName]*runningProbe{},
	}
	c.lapses = newLapseTracker(c.outages, config.Metrics.held.Add)
	informer := peeringinformers.ToTypedPeerEndpointInformer(config.Peers).TypedInformer()
	c.peers = informer.GetTypedIndexer()
	if err := informer.AddTypedIndexers(peeringinformers.PeerEndpointIndexers{
		byUID: func(peer *v1alpha1.PeerEndpoint) ([]string, error) { return []string{string(peer.UID)}, nil },
	}); err != nil {
		return nil, err
	}
	registration, err := informer.AddTypedEventHandler(peeringinformers.PeerEndpointHandlerFuncs{
		AddFunc: func(peer *v1alpha1.PeerEndpoint) { c.countAndEnqueue(peer, 1) },
		UpdateFunc: func(before, after *v1alpha1.PeerEndpoint) {
			c.countAndEnqueue(before, -1)
			c.countAndEnqueue(after, 1)
		},
		DeleteFunc: func(deleted peeringinformers.DeletedPeerEndpoint) { c.countAndEnqueue(deleted.OptionalObj, -1) },
	})
	if err != nil {
		return nil, err
	}
	c.synced = registration.HasSynced
	return c, nil
}

// countAndEnqueue adds delta to the gauge of peers, and queues the peer. peer is nil after a deletion
// of an object that the informer never had.
func (c *Controller) countAndEnqueue(peer *v1alpha1.PeerEndpoint, delta float64) {
	if peer != nil {
		c.config.Metrics.countPeer(peer, delta)
		c.queue.Add(cache.MetaObjectToName(peer))
	}
}

// Run works until ctx ends, and returns once its workers and probes have stopped.
func (c *Controller) Run(ctx context.Context) error {
	defer c.running.Wait()
	c.running.Go(func() { c.outages.watch(ctx, c.config.Leases.Ping) })
	c.running.Go(func() { wait.Until(func() { c.lapses.dropOldCauses(time.Now()) }, time.Minute, ctx.Done()) })
	c.running.Go(func() { wait.UntilWithContext(ctx, c.checkOverload, overloadCheckPeriod) })
	c.running.Go(func() { wait.UntilWithContext(ctx, c.watchLeases, 250*time.Millisecond) })
	worker.Run(ctx, c.queue, workers, c.work, c.synced)
	return nil
}

func (c *Controller) work(ctx context.Context, key cache.ObjectName) error {
	err := c.sync(ctx, key)
	if err == nil || apierrors.IsNotFound(err) {
		return nil
	}
	if !apierrors.IsConflict(err) && !errors.Is(err, context.Canceled) {
		klog.FromContext(ctx).Error(err, "Cannot update a peer's liveness", "peer", key)
	}
	return err
}

func (c *Controller) sync(ctx context.Context, key cache.ObjectName) error {
	peer, err := c.lister.PeerEndpoints(key.Namespace).Get(key.Name)
	if err != nil {
		c.stopProbe(key)
		c.lapses.forget(key)
		return err
	}
	verdict := c.syncProbe(ctx, key, peer)
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()

	switch record := peer.Status.Lease; {
	case verdict != nil && (peer.Status.Probe == nil || peer.Status.Probe.Result != verdict.Result):
		// The write queues the peer again, and its lease is handled then.
		peer = peer.DeepCopy()
		peer.Status.Probe = verdict
		return c.writeStatus(ctx, peer)
	case record == nil || peer.Spec.Lease == nil:
		c.lapses.forget(key)
		return nil
	case record.EndTime == nil:
		return c.expireIfLapsed(ctx, key, peer)
	default:
		c.lapses.forget(key)
		return c.deleteIfDue(ctx, key, peer)
	}
}
