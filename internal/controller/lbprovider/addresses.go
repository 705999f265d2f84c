package lbprovider

// This file keeps each provider's pool up to date, for the binding controller and for status.

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/client-go/tools/cache"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// minObserveInterval gathers a burst of changes into one observation.
	minObserveInterval = 20 * time.Millisecond
	// statusDelay gathers them further, since each write of status has every address.
	statusDelay = 100 * time.Millisecond
	// settlePoll is how often the hosts' reports are judged again while time alone may change the result.
	settlePoll = 200 * time.Millisecond
)

// addressWatch is the pool.Source of one provider.
type addressWatch struct {
	c     *Controller
	name  string
	hosts *remote.Provider

	// version counts the changes of what a Pool is made from.
	version  atomic.Int64
	cached   atomic.Pointer[versionedPool]
	outdated chan struct{}
	onChange atomic.Pointer[func()]

	// tracker belongs to run, which replaces latest.
	tracker *pool.Tracker
	latest  atomic.Pointer[poolState]
}

type versionedPool struct {
	*pool.Pool
	version int64
}

// poolState is all that status shows of a pool.
type poolState struct {
	pool.Result
	usage map[v1alpha1.IPFamily]pool.Usage
	// complete means that the hosts have listed their balancers and networks, on which usage depends.
	complete bool
	// generation is that of the LBProvider that was observed.
	generation int64
}

func (c *Controller) newAddressWatch(object *v1alpha1.LBProvider, hosts *remote.Provider) *addressWatch {
	w := &addressWatch{c: c, name: object.Name, hosts: hosts, outdated: make(chan struct{}, 1), tracker: pool.NewTracker(&object.Status)}
	// Bindings may ask before the first observation, and must get what the last leader knew.
	w.latest.Store(&poolState{Result: pool.Result{Holdings: w.tracker.Holdings(object.Spec.Announce)}})
	hosts.OnAddressChange(w.invalidate)
	return w
}

func (w *addressWatch) Holdings() *pool.Holdings { return &w.latest.Load().Holdings }

func (w *addressWatch) OnChange(changed func()) { w.onChange.Store(&changed) }

func (w *addressWatch) Pool() *pool.Pool {
	version := w.version.Load()
	if cached := w.cached.Load(); cached != nil && cached.version == version {
		return cached.Pool
	}
	p := w.c.newPool(w.name, w.hosts.HostAddresses())
	w.cached.Store(&versionedPool{p, version})
	return p
}

func (w *addressWatch) invalidate() {
	w.version.Add(1)
	signal(w.outdated)
}

func (c *Controller) newPool(name string, hosts []pool.Host) *pool.Pool {
	config := pool.Config{Provider: name, Hosts: hosts}
	if object, err := c.config.Objects.Lister().Get(name); err == nil {
		config.Entries = object.Spec.Addresses
		for _, other := range c.objects() {
			if providerconfig.OldestFirst(other, object) < 0 {
				config.Elsewhere = append(config.Elsewhere, other.Spec.Addresses...)
			}
			if other.Name != name && other.Status.Pool != nil {
				for _, address := range other.Status.Pool.Addresses {
					config.Elsewhere = append(config.Elsewhere, address.IP)
				}
			}
		}
	}
	for _, peer := range c.balancerHosts() {
		config.HostAddresses = append(config.HostAddresses, convert.Addresses(peer.Spec.Addresses)...)
	}
	return pool.New(config)
}

func (w *addressWatch) run(ctx context.Context) {
	defer w.c.config.Metrics.forget(w.name)
	if !cache.WaitForCacheSync(ctx.Done(), w.c.config.Bindings.Informer().HasSynced) {
		return
	}
	for {
		var settle <-chan time.Time
		if w.observe() {
			settle = time.After(settlePoll)
		}
		time.Sleep(minObserveInterval)
		select {
		case <-ctx.Done():
			return
		case <-w.outdated:
		case <-settle:
		}
	}
}

// observe brings latest up to date, and tells everyone who depends on it.
func (w *addressWatch) observe() (unsettled bool) {
	c := w.c
	object, err := c.config.Objects.Lister().Get(w.name)
	if err != nil {
		return false
	}
	o := pool.Observation{Mode: object.Spec.Announce, Hosts: w.hosts.HostAddresses()}
	o.Pool = c.newPool(w.name, o.Hosts)
	for _, binding := range c.bindingsOf(w.name) {
		// The hosts' lists tell whether its balancer is still there, and tell sooner.
		if binding.DeletionTimestamp == nil {
			o.Claimed = append(o.Claimed, convert.Addresses(binding.Status.Addresses)...)
		}
	}
	state := &poolState{Result: w.tracker.Observe(o, time.Now()), complete: o.Pool.Complete(), generation: object.Generation}
	state.usage = o.Pool.Usage(state.InUse)
	if was := w.latest.Swap(state); !reflect.DeepEqual(was, state) {
		c.queue.AddAfter(cache.ObjectName{Name: w.name}, statusDelay)
		c.config.Metrics.observe(w.name, state)
	}
	for _, e := range moveEvents(state.Moves) {
		c.config.Events.Event(object, e.kind, e.reason, e.message)
	}
	if changed := w.onChange.Load(); changed != nil {
		(*changed)()
	}
	return state.Unsettled
}

// drainWaitsFor names the addresses that a host still holds, or returns "".
func (w *addressWatch) drainWaitsFor(name string) string {
	var held []netip.Addr
	hosts := w.hosts.HostAddresses()
	if i := slices.IndexFunc(hosts, func(h pool.Host) bool { return h.Name == name }); i >= 0 && hosts[i].Answers {
		for _, report := range hosts[i].Report.Addresses {
			if report.Held {
				held = append(held, report.IP)
			}
		}
	} else {
		for address, holding := range w.Holdings().Addresses {
			if slices.Contains(holding.Holders, name) {
				held = append(held, address)
			}
		}
	}
	if len(held) == 0 {
		return ""
	}
	slices.SortFunc(held, netip.Addr.Compare)
	return fmt.Sprintf("Waiting for another host to take over %s, which this one still holds.", someOf(held))
}
