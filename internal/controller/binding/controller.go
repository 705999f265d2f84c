// Package binding keeps each LBBinding's load balancer in line with the peers or
// Nodes that it selects.
//
// Informers feed package membership (watch.go), and queue the bindings that a change
// affects. For each, the pure function step decides what to do (step*.go), and
// Controller.sync does it (executor.go): make a plan with package plan, call the
// provider, or write the binding. Separate workers add what package verdict makes of the
// balancer's health check (verdicts.go), turn the outcome into status (status.go, report.go), and
// tell peers when package drain finds them drained (drains.go). Package view makes the live view (backends.go).
// A binding's addresses from a pool are allocated before its plan is made (addresses.go).
// Each provider has its own queue and workers, which come and go with it (providers.go).
package binding

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
	peeringlisters "github.com/peer-apiserver/peer-apiserver/pkg/generated/listers/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	defaultProviderWorkers = 32
	// statusWorkers is how many bindings, and how many peers, have their status written at once.
	statusWorkers = 16
	// minWriteRetryDelay and maxWriteRetryDelay bound the backoff after a failed write of status.
	minWriteRetryDelay, maxWriteRetryDelay = 20 * time.Millisecond, 5 * time.Second
	// writeTimeout bounds one request to this server's own API.
	writeTimeout = 15 * time.Second
	// restoreTimeout bounds how long bindings that wait for Nodes delay the others after a restart.
	// It is also the head start of applied specs on a provider's first host.
	restoreTimeout = 3 * time.Second
	// unconfigured names the queue for the bindings whose provider is not configured.
	unconfigured = ""
)

// Config is what a Controller needs.
type Config struct {
	// Client must be the loopback client.
	Client clientset.Interface
	Peers  peeringinformers.PeerEndpointInformer
	// Bindings should drop managed fields, or each write of status sends them back.
	Bindings peeringinformers.LBBindingInformer
	// HostCluster is nil for a standalone server.
	HostCluster *HostCluster

	// Providers are those of the server's own configuration.
	Providers map[string]*providerconfig.Provider
	// LBProviders has the others. It may be nil.
	LBProviders  LBProviders
	ClusterName  string
	ResyncPeriod time.Duration
	Metrics      *Metrics
	// Events logs each event, and stores as many as its limits allow. It never blocks.
	Events record.EventRecorder

	// Leading tells whether the term is still valid. It is asked before each call to a provider.
	Leading func() bool
}

// HostCluster is what the controller needs of a host cluster.
type HostCluster struct {
	Nodes      coreinformers.NodeInformer
	Namespaces coreinformers.NamespaceInformer
	// Terminating tells whether a namespace is being deleted, as well as can be known before ctx ends.
	Terminating func(ctx context.Context, namespace string) bool
}

// Controller serves one term of leadership.
type Controller struct {
	config Config
	peers  peeringlisters.PeerEndpointLister
	// reports has the bindings whose status may need writing, and drains the peers whose drain needs checking.
	reports, drains worker.Queue
	// jitter supplies input.jitter. The simulation replaces it.
	jitter func() float64

	synced      []cache.InformerSynced
	nodesSynced cache.InformerSynced
	started     atomic.Bool

	// mu guards what follows, and the shared part of every entry. It is never locked during I/O.
	mu     sync.Mutex
	queues map[string]*providerQueue
	// startQueue starts a new queue's workers. It is nil except while Run runs.
	startQueue  func(*providerQueue)
	catalog     *membership.Catalog[*entry]
	entries     map[cache.ObjectName]*entry
	inNamespace membership.Index[string, *entry]
	draining    map[cache.ObjectName]*drain.Drain
	trackers    *drain.Index
	// conflicted are the bindings that were refused a listener or a name that another has.
	conflicted sets.Set[*entry]
}

// New registers with the informers, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		config:      config,
		peers:       config.Peers.Lister(),
		queues:      map[string]*providerQueue{},
		reports:     worker.NewQueue("binding_status", minWriteRetryDelay, maxWriteRetryDelay),
		drains:      worker.NewQueue("drain", minWriteRetryDelay, maxWriteRetryDelay),
		jitter:      rand.Float64,
		catalog:     membership.NewCatalog[*entry](),
		entries:     map[cache.ObjectName]*entry{},
		inNamespace: membership.Index[string, *entry]{},
		draining:    map[cache.ObjectName]*drain.Drain{},
		trackers:    drain.NewIndex(),
		conflicted:  sets.New[*entry](),
	}
	for name, p := range config.Providers {
		c.addQueue(name, p, nil, c.newEnvironment(&p.Allow))
	}
	c.addQueue(unconfigured, &providerconfig.Provider{Workers: 1}, nil, c.newEnvironment(nil))
	c.listProviders()
	return c, c.watch()
}

// Run works until ctx ends, and returns once its workers have stopped.
func (c *Controller) Run(ctx context.Context) error {
	// A plan made from part of the peers would take the rest out of their balancers.
	c.started.Store(cache.WaitForCacheSync(ctx.Done(), c.synced...))
	var running sync.WaitGroup
	running.Go(func() { worker.Run(ctx, c.reports, statusWorkers, c.report) })
	running.Go(func() { worker.Run(ctx, c.drains, statusWorkers, c.syncDrain) })
	c.mu.Lock()
	c.startQueue = func(q *providerQueue) {
		var queueCtx context.Context
		queueCtx, q.stop = context.WithCancel(ctx)
		running.Go(func() { c.serveProvider(queueCtx, q) })
	}
	for _, q := range c.queues {
		c.startQueue(q)
	}
	c.mu.Unlock()

	<-ctx.Done()
	c.mu.Lock()
	c.startQueue = nil
	c.mu.Unlock()
	running.Wait()
	return nil
}

// serveProvider does all the work for one provider, until ctx ends.
func (c *Controller) serveProvider(ctx context.Context, q *providerQueue) {
	if q.caller.Provider.StartsEmpty {
		c.restoreAfterRestart(ctx, q)
	}
	var running sync.WaitGroup
	running.Go(func() { c.runQueue(ctx, q) })
	running.Go(func() { q.caller.Watch(ctx, func(ref provider.Ref) { c.providerChanged(q, ref) }) })
	if q.caller.ReportsBackends() {
		running.Go(func() { q.caller.WatchBackends(ctx, func(ref provider.Ref) { c.verdictChanged(q, ref) }) })
		running.Go(func() {
			worker.Run(ctx, q.verdicts, q.workers(), func(ctx context.Context, key cache.ObjectName) error { return c.syncVerdicts(ctx, q, key) })
		})
	}
	if _, ok := q.caller.Provider.Provider.(provider.Lister); ok {
		running.Go(func() { c.reportOrphans(ctx, q) })
	}
	running.Wait()
}

func (c *Controller) runQueue(ctx context.Context, q *providerQueue) {
	worker.Run(ctx, q, q.workers(), func(ctx context.Context, key cache.ObjectName) error {
		c.mu.Lock()
		e := c.entries[key]
		c.mu.Unlock()
		// The binding may have been created again, with another provider.
		if e != nil && e.queue == q {
			if wake := c.sync(ctx, e, false); !wake.IsZero() {
				q.AddAfter(key, max(time.Until(wake), time.Millisecond))
			}
		}
		// step has its own backoff, so the queue's is not used.
		return nil
	})
}

// restoreAfterRestart sends every applied spec to a provider that loses its balancers in a
// restart, before its workers start. Otherwise a binding that was refused a listener could take
// it from the binding that had it, and so receive the clients of another namespace.
func (c *Controller) restoreAfterRestart(ctx context.Context, q *providerQueue) {
	c.mu.Lock()
	// A fixed order makes every restart alike, and lets the simulation replay one.
	waiting := slices.SortedFunc(maps.Values(c.entries), func(a, b *entry) int { return cmp.Compare(a.ref.ID, b.ref.ID) })
	c.mu.Unlock()
	// The timeout ends the polling, but not a call that is under way. The workers take over what is left.
	_ = wait.PollUntilContextTimeout(ctx, catchUpRetry, restoreTimeout, true, func(context.Context) (bool, error) {
		waiting = slices.DeleteFunc(waiting, func(e *entry) bool { return e.queue != q || c.sync(ctx, e, true).IsZero() })
		return len(waiting) == 0, nil
	})
}
