package binding

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
)

// LBProviders has the providers that come and go during a term. None has the name of one in Config.Providers.
type LBProviders interface {
	// Notify has changed called with all providers, at the start and after each change.
	Notify(changed func(map[string]providerconfig.Joined))
	// HasSynced is true once the first such call has returned.
	HasSynced() bool
	// DrainWaitsFor says what the drain of a balancer host waits for. It returns "" if that is over, or if the peer is no such host.
	DrainWaitsFor(ctx context.Context, peer cache.ObjectName) string
}

// providerQueue is the work queue for the bindings of one provider. Each has its
// own workers, so a provider that hangs delays no other.
type providerQueue struct {
	worker.Queue
	// verdicts has the bindings for whose verdicts the provider must be asked.
	verdicts worker.Queue
	caller   providerconfig.Caller
	// pool is nil unless the provider is an LBProvider.
	pool pool.Source

	// Controller.mu guards these. stop ends the workers, and is nil until they have started.
	env  *environment
	stop context.CancelFunc
	// claims has an entry for each binding, and waiting has those that lack an address.
	claims  pool.Claims
	waiting sets.Set[*entry]
	// lastPool is the snapshot for which those were last woken.
	lastPool *pool.Pool
}

func (q *providerQueue) workers() int {
	return cmp.Or(q.caller.Provider.Workers, defaultProviderWorkers)
}

func (c *Controller) newEnvironment(allow *providerconfig.Allow) *environment {
	return &environment{allow: allow, standalone: c.config.HostCluster == nil, resyncPeriod: c.config.ResyncPeriod}
}

// queueOf returns the queue for the bindings that name a provider.
func (c *Controller) queueOf(name string) *providerQueue {
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.queues[name], c.queues[unconfigured])
}

// setLBProviders adds, changes and removes queues, and moves the bindings between them.
func (c *Controller) setLBProviders(all map[string]providerconfig.Joined) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, q := range c.queues {
		if name != unconfigured && c.config.Providers[name] == nil && all[name].Provider != q.caller.Provider {
			c.removeQueue(name)
		}
	}
	for name, p := range all {
		env := c.newEnvironment(p.Allow)
		env.noHosts, env.restoreUntil = p.Hosts == 0, c.restoreDeadline(name, p.Hosts)
		env.hasPool, env.poolEntries = p.Pool != nil, p.Addresses
		if q := c.queues[name]; q != nil {
			c.setEnvironment(q, env)
		} else {
			c.config.Metrics.addProvider(name)
			c.addQueue(name, p.Provider, p.Pool, env)
		}
	}
	c.listProviders()
	for key, e := range c.entries {
		if binding := e.binding; e.queue != cmp.Or(c.queues[binding.Spec.Provider], c.queues[unconfigured]) {
			// It starts again from its status, as under a new leader.
			c.forget(e)
			c.bindingChanged(key, binding)
		}
	}
}

// restoreDeadline returns environment.restoreUntil for an LBProvider that now has this many hosts. A first host
// may start empty, and gives a listener to the first binding that asks. So the balancers that ran before
// get a head start, for the same reason as in restoreAfterRestart.
func (c *Controller) restoreDeadline(name string, hosts int) time.Time {
	q := c.queues[name]
	if q != nil && !q.env.noHosts {
		return q.env.restoreUntil
	}
	if hosts > 0 && c.started.Load() {
		for _, e := range c.entries {
			if e.binding.Spec.Provider == name && e.appliedSpec != nil {
				return time.Now().Add(restoreTimeout)
			}
		}
	}
	return time.Time{}
}

func (c *Controller) addQueue(name string, p *providerconfig.Provider, addresses pool.Source, env *environment) {
	q := &providerQueue{
		Queue:  worker.NewQueue("binding/"+name, minRetryDelay, maxRetryDelay),
		caller: providerconfig.Caller{Name: name, Provider: p, Leading: c.config.Leading, Observe: c.config.Metrics.observeCall},
		env:    env, pool: addresses, claims: pool.Claims{}, waiting: sets.New[*entry](),
	}
	if addresses != nil {
		addresses.OnChange(func() { c.poolChanged(q) })
	}
	if q.caller.ReportsBackends() {
		q.verdicts = worker.NewQueue("binding_verdicts/"+name, minAskRetryDelay, maxAskRetryDelay)
	}
	if c.queues[name] = q; c.startQueue != nil {
		c.startQueue(q)
	}
}

func (c *Controller) removeQueue(name string) {
	q := c.queues[name]
	delete(c.queues, name)
	c.config.Metrics.forgetProvider(name)
	if q.stop != nil {
		q.stop()
		return
	}
	// It has no workers, which would shut its queues down.
	if q.ShutDown(); q.verdicts != nil {
		q.verdicts.ShutDown()
	}
}

// setEnvironment gives a queue a new environment, and wakes its bindings if that differs.
func (c *Controller) setEnvironment(q *providerQueue, env *environment) {
	was := q.env
	// equality.Semantic would not do: it takes an empty list, which allows nothing, for a missing one.
	if reflect.DeepEqual(was, env) {
		return
	}
	q.env = env
	for _, e := range c.entries {
		switch {
		case e.queue != q:
		case was.noHosts != env.noHosts:
			e.resyncNow()
		default:
			e.recheckNow()
		}
	}
}

// listProviders tells the bindings that have no provider which ones there are.
func (c *Controller) listProviders() {
	env := c.newEnvironment(nil)
	env.providers = strings.Join(slices.DeleteFunc(slices.Sorted(maps.Keys(c.queues)), func(name string) bool { return name == unconfigured }), ", ")
	c.setEnvironment(c.queues[unconfigured], env)
}
