// Package hostlb is the engine of the providers that carry traffic on this machine: proxy and
// haproxy. It decides what makes a backend the same one (server.go), when a drain ends (drain.go)
// and who has a port (claims.go), and it keeps state files saved (store.go, package statefile).
// A provider has one engine for TCP and one for UDP, which split.go joins.
//
// One goroutine owns the State. Provider calls queue up for it, and it hands them in batches
// to a Driver, which makes its data plane follow. Other goroutines read immutable snapshots.
package hostlb

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// roundPeriod is how often failed saves are retried, and a round of sweeps over all balancers begins.
const roundPeriod = time.Second

// Driver is a data plane. Apart from Check, its methods run on the engine's goroutine.
type Driver[B Snapshot] interface {
	// Check refuses a spec that Host.Check accepts and this data plane cannot honour.
	Check(spec provider.Spec) error
	// Apply takes each change through State.Admit, the data plane, State.Commit and Change.Finish.
	// Prepare may stand in for Admit if the sockets stay the same. A change may be left for a later Tick.
	Apply(ctx context.Context, batch []*Change[B])
	// Tick does the driver's periodic work. It returns false if the data plane cannot be swept now.
	Tick(ctx context.Context) bool
	// Sweep is called for each balancer about once a second, and at its drain deadlines.
	// It cuts the connections of the drains that are overdue, and returns the servers whose drain is
	// over because they have none. It removes those from the data plane if they are Unlisted.
	Sweep(b B, drains []Drain) (drained []Server, err error)
	// Observe returns what the data plane sees of each of the balancer's servers, in any order.
	// When a verdict changes, the driver calls State.VerdictChanged within a quarter of a second.
	Observe(b B) ([]Observation, error)
	// Connected names the backends that have open connections, in any order and with repeats.
	// Drains wait on it, so unlike Observe it may not answer from a recent count.
	Connected(b B) ([]string, error)
	// Close is called once, after the last call of any other method.
	Close() error
}

// Engine is a provider made of a State and a Driver.
type Engine[B Snapshot] struct {
	state  *State[B]
	driver Driver[B]

	changes chan *Change[B]
	queries chan func()
	stopped chan struct{}
	close   func() error

	// A round is one call of Driver.Sweep for each balancer, spread over several ticks if there are many.
	// unswept has the IDs that are left in this round. The next round begins no sooner than nextRound.
	unswept   []string
	nextRound time.Time
}

// Start runs an engine until Close. It calls the driver's Tick at least once in each period.
func Start[B Snapshot](ctx context.Context, state *State[B], driver Driver[B], period time.Duration) *Engine[B] {
	e := &Engine[B]{state: state, driver: driver, changes: make(chan *Change[B]), queries: make(chan func()), stopped: make(chan struct{})}
	ctx, stop := context.WithCancel(ctx)
	e.close = sync.OnceValue(func() error {
		stop()
		<-e.stopped
		return driver.Close()
	})
	go e.run(ctx, period)
	return e
}

// Close stops the engine, and then closes the driver.
func (e *Engine[B]) Close() error { return e.close() }

func (e *Engine[B]) run(ctx context.Context, period time.Duration) {
	defer close(e.stopped)
	if e.state.store != nil {
		// A Store's saves need nothing from this goroutine, so no drain or change has to wait for a failing disk.
		var retries sync.WaitGroup
		retries.Go(func() { wait.UntilWithContext(ctx, e.state.Files.Retry, roundPeriod) })
		defer retries.Wait()
	}
	timer := time.NewTimer(0)
	for ctx.Err() == nil {
		timer.Reset(time.Until(e.state.wakeAt))
		select {
		case <-ctx.Done():
		case c := <-e.changes:
			e.driver.Apply(ctx, e.gather(c))
		case query := <-e.queries:
			query()
		case <-timer.C:
			e.tick(ctx, period)
		}
	}
}

func (e *Engine[B]) tick(ctx context.Context, period time.Duration) {
	now := time.Now()
	e.state.wakeAt = now.Add(period)
	if !now.Before(e.nextRound) {
		e.nextRound = now.Add(roundPeriod)
		if e.state.store == nil {
			// A driver's own saves read the State, so they are retried on this goroutine.
			e.state.Files.Retry(ctx)
		}
		if len(e.unswept) == 0 {
			e.unswept = slices.Collect(maps.Keys(e.state.all))
		}
	}
	if !e.driver.Tick(ctx) {
		return
	}
	if err := e.sweep(); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot follow a balancer's connections")
	}
}

// gather adds all the changes that arrived during the last step, so that they can share one write to disk.
func (e *Engine[B]) gather(first *Change[B]) []*Change[B] {
	for batch := []*Change[B]{first}; ; {
		select {
		case c := <-e.changes:
			batch = append(batch, c)
		default:
			return batch
		}
	}
}
