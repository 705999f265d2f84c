package hostlb

// This file is the Engine's provider interface. Any goroutine may call it.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// maxIDLength keeps a balancer's ID, even when escaped, within a file name.
	maxIDLength = 64
	watchPeriod = time.Second
)

var errClosed = errors.New("the provider is closed")

// Provider runs the balancers of this machine, whichever data planes carry them. Split implements it.
type Provider interface {
	Plane
	provider.BackendReporter
	Floating() []netip.Addr
}

// Plane is an Engine without its type parameter, for callers that can use any driver.
type Plane interface {
	provider.Provider
	provider.Lister
	provider.ConnectionReporter
	provider.Watcher
	WatchBackends(ctx context.Context, changed func(provider.Ref))
	Observe(ctx context.Context, id string) ([]Observation, error)
	Spec(id string) *provider.Spec
	Trouble() Trouble
	SetBindAddress(netip.Addr)
	// Answers returns an error unless the data plane shows that it runs. It waits for no other call.
	Answers() error
	Close() error
}

// Check implements provider.Provider.
func (e *Engine[B]) Check(_ context.Context, spec provider.Spec) error {
	return cmp.Or(e.state.host.Check(spec), e.driver.Check(spec))
}

// Get implements provider.Provider.
func (e *Engine[B]) Get(_ context.Context, wanted provider.Balancer) (provider.Status, error) {
	if b := e.get(wanted.ID); b != nil {
		return e.WithProblems(b.status()), nil
	}
	return provider.Status{}, provider.ErrNotFound
}

// WithProblems adds to a balancer's status the problems that all balancers share.
func (e *Engine[B]) WithProblems(status provider.Status) provider.Status {
	status.Degraded = statefile.Join(status.Degraded, e.state.trouble.Load().Message, e.state.Files.Problems())
	return status
}

// Answers implements Plane for a data plane in this process, which runs whenever its caller does.
func (*Engine[B]) Answers() error { return nil }

// Trouble returns what is wrong with the data plane as a whole.
func (e *Engine[B]) Trouble() Trouble { return *e.state.trouble.Load() }

// Spec returns the spec that a balancer runs with, or nil if there is no such balancer.
func (e *Engine[B]) Spec(id string) *provider.Spec {
	if b := e.get(id); b != nil {
		return &b.Spec
	}
	return nil
}

// SetBindAddress is for a host that learns its address while it serves. It applies to later requests.
func (e *Engine[B]) SetBindAddress(address netip.Addr) { e.state.host.bind.Store(&address) }

// List implements provider.Lister. It is in order of ID.
func (e *Engine[B]) List(context.Context) ([]provider.Ref, error) {
	var refs []provider.Ref
	for _, b := range Sorted(e.snapshots()) {
		refs = append(refs, b.Base().Ref)
	}
	return refs, nil
}

// Sorted returns balancers in order of ID.
func Sorted[B Snapshot](all map[string]B) []B {
	return slices.SortedFunc(maps.Values(all), func(a, b B) int { return cmp.Compare(a.Base().ID, b.Base().ID) })
}

// Ensure returns once the data plane serves the balancer, and any state file is saved or the status says why not.
func (e *Engine[B]) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if request.ID == "" || len(request.ID) > maxIDLength {
		return provider.Status{}, fmt.Errorf("a balancer's ID must have from 1 to %d characters", maxIDLength)
	}
	if err := e.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	c := &Change[B]{ID: request.ID, Request: &request}
	if err := e.submit(ctx, c); err != nil {
		return provider.Status{}, err
	}
	if e.state.store != nil {
		// On the caller's goroutine, so that other balancers do not wait for the disk.
		e.state.store.save(ctx, c.Next.Base())
	}
	return e.WithProblems(c.Next.Base().status()), nil
}

// Delete removes a balancer and cuts its connections. It does so even if the balancer's
// file cannot be removed, but then returns an error, since a restart would bring it back.
func (e *Engine[B]) Delete(ctx context.Context, unwanted provider.Balancer) error {
	var err error
	if e.state.store != nil {
		err = e.state.store.Files.Remove(ctx, e.state.store.Path(unwanted.ID))
	}
	return errors.Join(e.submit(ctx, &Change[B]{ID: unwanted.ID}), err)
}

// Connected implements provider.ConnectionReporter.
func (e *Engine[B]) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	return query(ctx, e, func() ([]string, error) {
		b, ok := e.state.all[ref.ID]
		if !ok {
			return nil, nil
		}
		names, err := e.driver.Connected(b)
		slices.Sort(names)
		return slices.Compact(names), err
	})
}

// query runs f on the engine's goroutine.
func query[B Snapshot, T any](ctx context.Context, e *Engine[B], f func() ([]T, error)) ([]T, error) {
	var result []T
	var queryErr error
	done := make(chan struct{})
	work := func() {
		defer close(done)
		result, queryErr = f()
	}
	if err := call(ctx, e.stopped, e.queries, work, done); err != nil {
		return nil, err
	}
	return result, queryErr
}

// Watch implements provider.Watcher. It reports each balancer that is parked or
// ceases to be, and every balancer when the problems that they share have changed.
func (e *Engine[B]) Watch(ctx context.Context, changed func(provider.Ref)) {
	var before map[string]B
	var lastTrouble Trouble
	var lastFiles int
	wait.UntilWithContext(ctx, func(context.Context) {
		trouble, files, all := *e.state.trouble.Load(), e.state.Files.Poll(), e.snapshots()
		for id, b := range all {
			old, existed := before[id]
			if wasParked := existed && old.Base().Parked != nil; wasParked != (b.Base().Parked != nil) || trouble != lastTrouble || files != lastFiles {
				changed(b.Base().Ref)
			}
		}
		before, lastTrouble, lastFiles = all, trouble, files
	}, watchPeriod)
}

func (e *Engine[B]) get(id string) *Balancer {
	e.state.mu.RLock()
	defer e.state.mu.RUnlock()
	if b, ok := e.state.all[id]; ok {
		return b.Base()
	}
	return nil
}

func (e *Engine[B]) balancers() []*Balancer {
	e.state.mu.RLock()
	defer e.state.mu.RUnlock()
	all := make([]*Balancer, 0, len(e.state.all))
	for _, b := range e.state.all {
		all = append(all, b.Base())
	}
	return all
}

func (e *Engine[B]) snapshots() map[string]B {
	e.state.mu.RLock()
	defer e.state.mu.RUnlock()
	return maps.Clone(e.state.all)
}

func (e *Engine[B]) submit(ctx context.Context, c *Change[B]) error {
	c.abandoned, c.done = ctx.Done(), make(chan struct{})
	if err := call(ctx, e.stopped, e.changes, c, c.done); err != nil {
		return err
	}
	return c.err
}

// call hands work to the engine's goroutine and waits until it is done.
func call[T any](ctx context.Context, stopped <-chan struct{}, queue chan<- T, work T, done <-chan struct{}) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	for {
		select {
		case queue <- work:
			queue = nil
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-stopped:
			return errClosed
		}
	}
}
