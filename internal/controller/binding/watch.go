package binding

import (
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func (c *Controller) watch() error {
	peers, peersErr := follow(c, c.config.Peers.Informer(), c.peerChanged)
	bindings, bindingsErr := follow(c, c.config.Bindings.Informer(), c.bindingChanged)
	c.synced = []cache.InformerSynced{peers, bindings}
	var nodesErr error
	if host := c.config.Host; host != nil {
		// Only the bindings that need Nodes wait for them: the host may be down.
		c.nodesSynced, nodesErr = follow(c, host.Nodes.Informer(), c.nodeChanged)
	}
	return errors.Join(peersErr, bindingsErr, nodesErr)
}

// follow calls changed under the controller's lock, with nil for an object that is gone.
func follow[T metav1.Object](c *Controller, informer cache.SharedIndexInformer, changed func(cache.ObjectName, T)) (cache.InformerSynced, error) {
	notify := func(name cache.ObjectName, object T) {
		c.mu.Lock()
		defer c.mu.Unlock()
		changed(name, object)
	}
	put := func(object any) { notify(cache.MetaObjectToName(object.(T)), object.(T)) }
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    put,
		UpdateFunc: func(_, object any) { put(object) },
		DeleteFunc: func(object any) {
			if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
				var gone T
				notify(name, gone)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	return registration.HasSynced, nil
}

func (c *Controller) peerChanged(name cache.ObjectName, peer *v1alpha1.PeerEndpoint) {
	delete(c.draining, name)
	if peer == nil {
		c.memberChanged(name, nil)
		return
	}
	c.memberChanged(name, peerMember(peer))
	if meta.IsStatusConditionFalse(peer.Status.Conditions, v1alpha1.ConditionDrained) {
		c.draining[name] = peer
		c.drains.Add(name)
	}
}

func (c *Controller) nodeChanged(name cache.ObjectName, node *corev1.Node) {
	if node == nil {
		c.memberChanged(name, nil)
	} else {
		c.memberChanged(name, nodeMember(node))
	}
}

func (c *Controller) memberChanged(name cache.ObjectName, m *member) {
	var now time.Time
	if c.started.Load() {
		now = time.Now()
	}
	for g := range c.catalog.put(name, m) {
		g.burst.note(now, len(g.users))
		for e := range g.users {
			if e.changedAt.IsZero() {
				e.changedAt = now
			}
			e.lane.queue.Add(e.key)
		}
	}
}

func (c *Controller) bindingChanged(name cache.ObjectName, binding *v1alpha1.LBBinding) {
	e := c.entries[name]
	if e != nil && (binding == nil || binding.UID != e.binding.UID) {
		c.forget(e)
		e = nil
	}
	switch {
	case binding == nil:
		return
	case e == nil:
		e = c.newEntry(name, binding)
	case binding.Generation == e.binding.Generation && deleting(binding) == deleting(e.binding):
		// Status may have been overwritten, or a report may have lost a race with this write.
		e.binding = binding
		if e.outcome != nil && !e.reportDue {
			c.reports.Add(name)
		}
		return
	}
	e.binding = binding
	c.regroup(e)
	e.lane.queue.Add(name)
}

func deleting(binding *v1alpha1.LBBinding) bool { return binding.DeletionTimestamp != nil }
