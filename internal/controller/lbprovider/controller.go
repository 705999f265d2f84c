// Package lbprovider is the leader's side of LBProviders. It does two jobs, so that no write delays a change of hosts.
//
// One goroutine makes a provider of each LBProvider and its joined hosts, and hands those to the binding
// controller (running.go). A worker keeps the objects up to date (sync.go): pure functions decide on
// the mirrors of the file's providers (mirror.go), on status (status.go) and on Events (events.go).
// Each provider has one more goroutine, which follows the addresses of its pool (addresses.go).
package lbprovider

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	minRetryDelay, maxRetryDelay = 20 * time.Millisecond, 10 * time.Second
	// recountDelay gathers the changes of many bindings into one count.
	recountDelay = 500 * time.Millisecond
	// byProvider indexes the bindings by spec.provider.
	byProvider = "provider"
)

// Config is what a Controller needs.
type Config struct {
	// Client must be the loopback client.
	Client   clientset.Interface
	Objects  peeringinformers.LBProviderInformer
	Peers    peeringinformers.PeerEndpointInformer
	Bindings peeringinformers.LBBindingInformer
	// Namespaces is nil for a standalone server.
	Namespaces coreinformers.NamespaceInformer
	// HostNamespace has the balancer hosts' PeerEndpoints.
	HostNamespace string

	// File is this replica's configuration, and Providers what was opened from it.
	File      *providerconfig.Configuration
	Providers *providerconfig.Set
	// ConfiguredAnywhere returns the providers that any running replica has in its file.
	ConfiguredAnywhere func(context.Context) (sets.Set[string], error)
	// Changed is called after LBProviders or their hosts have changed. It must not block.
	Changed func()
	Events  record.EventRecorder
	Metrics *Metrics
}

// Controller serves one term of leadership.
type Controller struct {
	config Config
	// queue has the names of the providers whose objects may need a write.
	queue worker.Queue
	// outdated wakes the goroutine that keeps running up to date.
	outdated chan struct{}
	synced   []cache.InformerSynced

	notify    func(map[string]providerconfig.Joined)
	hasSynced atomic.Bool

	// running is replaced whole, by one goroutine.
	running atomic.Pointer[map[string]*runningProvider]
}

// New registers with the informers, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		config: config, queue: worker.NewQueue("lbprovider", minRetryDelay, maxRetryDelay),
		outdated: make(chan struct{}, 1), notify: func(map[string]providerconfig.Joined) {},
	}
	c.running.Store(&map[string]*runningProvider{})
	for name, p := range config.Providers.ByName {
		c.queue.Add(cache.ObjectName{Name: name})
		if hosts, ok := p.Provider.(*remote.Provider); ok {
			hosts.OnHealthChange(func() { c.queue.Add(cache.ObjectName{Name: name}) })
		}
	}
	c.synced = []cache.InformerSynced{config.Objects.Informer().HasSynced, config.Peers.Informer().HasSynced}
	err := errors.Join(
		config.Bindings.Informer().AddIndexers(cache.Indexers{byProvider: func(object any) ([]string, error) {
			return []string{object.(*v1alpha1.LBBinding).Spec.Provider}, nil
		}}),
		follow(config.Objects.Informer(), c.objectChanged),
		follow(config.Peers.Informer(), c.peerChanged),
		follow(config.Bindings.Informer(), func(binding *v1alpha1.LBBinding) {
			c.queue.AddAfter(cache.ObjectName{Name: binding.Spec.Provider}, recountDelay)
			if p := (*c.running.Load())[binding.Spec.Provider]; p != nil && p.addresses != nil && len(binding.Status.Addresses) > 0 {
				signal(p.addresses.outdated)
			}
		}),
	)
	if config.Namespaces != nil {
		err = errors.Join(err, follow(config.Namespaces.Informer(), func(*corev1.Namespace) { c.queueAll(recountDelay) }))
	}
	return c, err
}

// follow calls changed with each object that is added or deleted, and with both versions of one that is updated.
func follow[T cache.Object](informer cache.SharedIndexInformer, changed func(T)) error {
	notify := func(object any) {
		if unknown, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = unknown.Obj
		}
		if typed, ok := object.(T); ok {
			changed(typed)
		}
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: notify, DeleteFunc: notify, UpdateFunc: func(old, object any) { notify(old); notify(object) },
	})
	return err
}

func (c *Controller) objectChanged(object *v1alpha1.LBProvider) {
	c.markOutdated()
	c.queue.Add(cache.ObjectName{Name: object.Name})
	// Another may have become the default, or ceased to be.
	c.queueAll(0)
}

func (c *Controller) peerChanged(peer *v1alpha1.PeerEndpoint) {
	if name := c.providerOf(peer); name != "" {
		c.markOutdated()
		c.queue.Add(cache.ObjectName{Name: name})
	}
}

func (c *Controller) markOutdated() { signal(c.outdated) }

// signal wakes the reader of a channel that has room for one value.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func (c *Controller) queueAll(delay time.Duration) {
	for _, name := range c.config.Objects.Informer().GetStore().ListKeys() {
		c.queue.AddAfter(cache.ObjectName{Name: name}, delay)
	}
}

func (c *Controller) objects() []*v1alpha1.LBProvider {
	objects, _ := c.config.Objects.Lister().List(labels.Everything()) // A cache cannot fail.
	return objects
}

func (c *Controller) bindingsOf(provider string) (bindings []*v1alpha1.LBBinding) {
	objects, _ := c.config.Bindings.Informer().GetIndexer().ByIndex(byProvider, provider) // New has added the index.
	for _, object := range objects {
		bindings = append(bindings, object.(*v1alpha1.LBBinding))
	}
	return bindings
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { worker.Run(ctx, c.queue, 1, c.sync, c.HasSynced, c.config.Bindings.Informer().HasSynced) })
	if cache.WaitForCacheSync(ctx.Done(), c.synced...) {
		c.runProviders(ctx)
	}
	running.Wait()
	return nil
}
