package liveness

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
)

const overloadCheckPeriod = 100 * time.Millisecond

// watchLeases keeps c.lapses current, and queues each peer whose lease lapses. It returns when the
// watch breaks.
func (c *Controller) watchLeases(ctx context.Context) {
	err := c.config.Leases.Watch(ctx, keyObserver{c})
	c.replicaOverloaded.Store(false)
	klog.FromContext(ctx).V(2).Info("Listing the leases again", "reason", err)
}

func (c *Controller) checkOverload(context.Context) {
	if c.config.Overloaded() || c.replicaOverloaded.Load() {
		c.lapses.recordOverload(time.Now())
	}
}

// keyObserver is the Controller as a lease.Observer.
type keyObserver struct{ *Controller }

func (o keyObserver) Listed(alive sets.Set[types.UID]) {
	for peer := range o.lapses.replaceAlive(alive, time.Now()) {
		o.enqueue(peer)
	}
}

func (o keyObserver) Returned(peer types.UID) { o.lapses.recordReturn(peer, time.Now()) }

func (o keyObserver) Lapsed(peer types.UID, cause lease.Cause) {
	if cause == lease.NotRenewed && o.config.EtcdMemberAway() {
		cause = lease.PerhapsRevoked
	}
	o.lapses.recordLapse(peer, cause, time.Now())
	o.enqueue(peer)
}

func (o keyObserver) Overloaded(overloaded bool) { o.replicaOverloaded.Store(overloaded) }

func (o keyObserver) enqueue(uid types.UID) {
	peers, _ := o.peers.ByTypedIndex(byUID, string(uid))
	for _, peer := range peers {
		o.queue.Add(cache.MetaObjectToName(peer))
	}
}
