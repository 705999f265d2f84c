// Package binding keeps each LBBinding's load balancer in step with the peers or
// Nodes that it selects. It plans from a snapshot, applies the plan through the
// provider, and reports in status, off the path to the provider.
package binding

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	reportWorkers = 16
	drainWorkers  = 16
	// writeTimeout bounds one request to this server's own API.
	writeTimeout = 15 * time.Second
)

// Config is what a Controller needs.
type Config struct {
	// Client must be the loopback client.
	Client clientset.Interface
	Peers  peeringinformers.PeerEndpointInformer
	// Bindings should drop managed fields, or each write of status sends them back.
	Bindings peeringinformers.LBBindingInformer
	// Host is nil when the server stands alone.
	Host *Host

	Providers    map[string]*providerconfig.Provider
	ClusterName  string
	ResyncPeriod time.Duration
	Metrics      *Metrics

	// Leading is asked before each call to a provider. A process that resumes from
	// a freeze runs for a while before its context ends.
	Leading func() bool
}

// Host is what the controller needs of a host cluster.
type Host struct {
	Nodes  coreinformers.NodeInformer
	Events record.EventRecorder
	// Terminating tells whether a namespace is being deleted, as well as can be known before ctx ends.
	Terminating func(ctx context.Context, namespace string) bool
}

// lane is the bindings of one provider. Each has its own workers, so a provider
// that hangs holds up no other.
type lane struct {
	name string
	// provider is nil in the lane of the bindings whose provider is not configured.
	provider *providerconfig.Provider
	queue    workqueue.TypedDelayingInterface[cache.ObjectName]
	leading  func() bool
	metrics  *Metrics
}

// Controller serves one term of leadership.
type Controller struct {
	config  Config
	lanes   map[string]*lane
	unknown *lane
	reports workqueue.TypedRateLimitingInterface[cache.ObjectName]
	drains  workqueue.TypedRateLimitingInterface[cache.ObjectName]

	synced      []cache.InformerSynced
	nodesSynced cache.InformerSynced
	started     atomic.Bool

	// mu guards what follows, and the shared part of every entry.
	mu          sync.Mutex
	catalog     *catalog
	entries     map[cache.ObjectName]*entry
	inNamespace index[string, *entry]
	// conflicted are the bindings that wait for something that another may have.
	conflicted sets.Set[*entry]
	// draining has the peers whose Drained condition is still false.
	draining map[cache.ObjectName]*v1alpha1.PeerEndpoint
}

// New registers with the informers, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		config:      config,
		lanes:       map[string]*lane{},
		reports:     newRetryQueue("binding_status"),
		drains:      newRetryQueue("drain"),
		catalog:     newCatalog(),
		entries:     map[cache.ObjectName]*entry{},
		inNamespace: index[string, *entry]{},
		conflicted:  sets.New[*entry](),
		draining:    map[cache.ObjectName]*v1alpha1.PeerEndpoint{},
	}
	for name, p := range config.Providers {
		c.lanes[name] = c.newLane(name, p)
	}
	c.unknown = c.newLane("", nil)
	return c, c.watch()
}

func (c *Controller) newLane(name string, p *providerconfig.Provider) *lane {
	queue := workqueue.NewTypedDelayingQueueWithConfig(
		workqueue.TypedDelayingQueueConfig[cache.ObjectName]{Name: "binding/" + name})
	return &lane{name: name, provider: p, queue: queue, leading: c.config.Leading, metrics: c.config.Metrics}
}

func newRetryQueue(name string) workqueue.TypedRateLimitingInterface[cache.ObjectName] {
	return workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](20*time.Millisecond, 5*time.Second),
		workqueue.TypedRateLimitingQueueConfig[cache.ObjectName]{Name: name})
}

// Run works until ctx ends, and returns once its workers have stopped.
func (c *Controller) Run(ctx context.Context) error {
	var workers sync.WaitGroup
	defer workers.Wait()
	work := func(queue workqueue.TypedInterface[cache.ObjectName], count int, do func(context.Context, cache.ObjectName)) {
		context.AfterFunc(ctx, queue.ShutDown)
		for range count {
			workers.Go(func() {
				for key, done := queue.Get(); !done && ctx.Err() == nil; key, done = queue.Get() {
					do(ctx, key)
					queue.Done(key)
				}
			})
		}
	}

	// A plan made from part of the peers would take the rest out of their balancers.
	c.started.Store(cache.WaitForCacheSync(ctx.Done(), c.synced...))
	work(c.reports, reportWorkers, c.report)
	work(c.drains, drainWorkers, c.checkDrain)
	work(c.unknown.queue, 1, func(ctx context.Context, key cache.ObjectName) { c.sync(ctx, c.unknown, key) })
	for _, l := range c.lanes {
		if l.provider.Volatile {
			c.reinstate(ctx, l)
		}
		work(l.queue, cmp.Or(l.provider.Workers, defaultWorkers), func(ctx context.Context, key cache.ObjectName) { c.sync(ctx, l, key) })
		if watcher, ok := l.provider.Provider.(provider.Watcher); ok {
			workers.Go(func() { watcher.Watch(ctx, func(ref provider.Ref) { c.providerChanged(l, ref) }) })
		}
		if lister, ok := l.provider.Provider.(provider.Lister); ok {
			workers.Go(func() { c.reportOrphans(ctx, l, lister) })
		}
	}
	<-ctx.Done()
	return nil
}

func (c *Controller) providerChanged(l *lane, ref provider.Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[cache.NewObjectName(ref.Namespace, ref.Name)]; e != nil && e.lane == l && e.ref.ID == ref.ID {
		e.urge()
	}
}
