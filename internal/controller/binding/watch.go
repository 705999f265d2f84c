package binding

import (
	"cmp"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (c *Controller) watch() error {
	peers, peersErr := follow(c, c.config.Peers.Informer(), c.peerChanged)
	bindings, bindingsErr := follow(c, c.config.Bindings.Informer(), c.bindingChanged)
	c.synced = []cache.InformerSynced{peers, bindings}
	if c.config.LBProviders != nil {
		// Until they are known, their bindings would look as if they had no provider.
		c.synced = append(c.synced, c.config.LBProviders.HasSynced)
		c.config.LBProviders.Notify(c.setLBProviders)
	}
	var nodesErr, namespacesErr error
	if host := c.config.HostCluster; host != nil {
		// Only the bindings that need Nodes wait for them: the host cluster may be down.
		c.nodesSynced, nodesErr = follow(c, host.Nodes.Informer(), c.nodeChanged)
		_, namespacesErr = follow(c, host.Namespaces.Informer(), c.namespaceChanged)
	}
	return errors.Join(peersErr, bindingsErr, nodesErr, namespacesErr)
}

// follow calls changed under the controller's lock, with nil for an object that is gone.
func follow[T cache.Object](c *Controller, informer cache.SharedIndexInformer, changed func(cache.ObjectName, T)) (cache.InformerSynced, error) {
	notify := func(name cache.ObjectName, object T) {
		c.mu.Lock()
		defer c.mu.Unlock()
		changed(name, object)
	}
	put := func(object T) { notify(cache.NewObjectName(object.GetNamespace(), object.GetName()), object) }
	registration, err := cache.NewTypedSharedIndexInformer[T](informer).AddTypedEventHandler(cache.TypedResourceEventHandlerFuncs[T]{
		AddFunc:    put,
		UpdateFunc: func(_, object T) { put(object) },
		DeleteFunc: func(deleted cache.DeletedObject[T]) { notify(deleted.GetObjectName(), *new(T)) },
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
	c.memberChanged(name, membership.ForPeer(peer))
	if d := drain.Of(peer); d != nil {
		c.draining[name] = d
		c.drains.Add(name)
	}
}

func (c *Controller) nodeChanged(name cache.ObjectName, node *corev1.Node) {
	var m *membership.Member
	if node != nil {
		m = membership.ForNode(node)
	}
	c.memberChanged(name, m)
}

// namespaceChanged has the bindings judged again whose allow list looks at the namespace's labels.
func (c *Controller) namespaceChanged(name cache.ObjectName, _ *corev1.Namespace) {
	for e := range c.inNamespace[name.Name] {
		if e.queue.env.needsLabels() {
			e.recheckNow()
		}
	}
}

// namespaceLabels returns nil while the host cluster has not shown the namespace.
func (c *Controller) namespaceLabels(name string) labels.Set {
	nameLabel := labels.Set{corev1.LabelMetadataName: name}
	if c.config.HostCluster == nil {
		return nameLabel
	}
	namespace, err := c.config.HostCluster.Namespaces.Lister().Get(name)
	if err != nil {
		return nil
	}
	return labels.Merge(namespace.Labels, nameLabel)
}

func (c *Controller) memberChanged(name cache.ObjectName, m *membership.Member) {
	// The first listing is not a change: with a zero time it is neither debounced nor timed.
	var now time.Time
	if c.started.Load() {
		now = time.Now()
	}
	for g := range c.catalog.Put(name, m, now) {
		for e := range g.Users {
			e.changedAt = cmp.Or(e.changedAt, now)
			e.queue.Add(e.key)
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
		// The spec is unchanged, so no sync is needed. But check the status again: this
		// write may have overwritten it, or made our own write fail with a conflict.
		e.binding = binding
		if e.outcome != nil && !e.reportDelayed {
			c.reports.Add(name)
		}
		return
	}
	e.binding, e.group = binding, c.switchGroup(e, e.group, &binding.Spec)
	// The claim has what the spec names, too.
	c.setClaim(e, e.queue.claims[e.owner()].Has)
	e.queue.Add(name)
}

// providerChanged is called by a provider.Watcher for a balancer that needs repair.
func (c *Controller) providerChanged(q *providerQueue, ref provider.Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entryOf(q, ref); e != nil {
		e.resyncNow()
	}
}
