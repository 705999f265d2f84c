// Package haproxy runs balancers in a real HAProxy, which outlives this process.
//
// One goroutine owns the state directory and HAProxy. Calls queue up for it, and it
// takes them in batches: changes of membership go through the runtime API at once,
// while changes that need a reload wait a moment for others to share it with.
package haproxy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var errClosed = errors.New("the haproxy provider is closed")

// Provider runs balancers in one HAProxy.
type Provider struct {
	host   hostlb.Host
	engine *engine

	stop    context.CancelFunc
	stopped chan struct{}
	release func() error
}

var (
	_ provider.Provider           = (*Provider)(nil)
	_ provider.Lister             = (*Provider)(nil)
	_ provider.ConnectionReporter = (*Provider)(nil)
	_ provider.Watcher            = (*Provider)(nil)
)

// New locks the state directory, and adopts the HAProxy that runs there or starts
// one with the stored balancers. If HAProxy fails, calls say why while it is retried.
func New(config Config) (*Provider, error) {
	if errs := config.Validate(nil); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	host, err := hostlb.NewHost(config.BindAddress, config.AllowedAddresses)
	if err != nil {
		return nil, err
	}
	binary, err := findBinary(config.Binary)
	if err != nil {
		return nil, err
	}
	dir, err := openDirectory(config.StateDir)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), klog.Background().WithName("haproxy")))
	e, err := newEngine(ctx, host, dir, newProcess(binary, dir))
	if err != nil {
		stop()
		return nil, errors.Join(err, dir.close())
	}

	p := &Provider{host: host, engine: e, stop: stop, stopped: make(chan struct{}), release: sync.OnceValue(dir.close)}
	var watchdog sync.WaitGroup
	watchdog.Go(func() { e.process.killFrozenWorkers(ctx, e.killed) })
	e.supervise(ctx)
	go func() {
		defer close(p.stopped)
		e.run(ctx)
		watchdog.Wait()
	}()
	return p, nil
}

// Close lets go of the state directory. HAProxy goes on serving.
func (p *Provider) Close() error {
	p.stop()
	<-p.stopped
	return p.release()
}

// Check refuses what HAProxy cannot honour.
func (p *Provider) Check(_ context.Context, spec provider.Spec) error {
	return checkSpec(p.host, spec)
}

// Get returns the status of a balancer.
func (p *Provider) Get(_ context.Context, wanted provider.Balancer) (provider.Status, error) {
	// In this order, since a balancer becomes known before it ceases to be unknown.
	unknown := p.engine.currentUnknown().has(wanted.ID)
	if b := p.engine.current()[wanted.ID]; b != nil {
		return p.withProblems(b.status()), nil
	}
	if unknown {
		return p.withProblems(provider.Status{}), nil
	}
	return provider.Status{}, provider.ErrNotFound
}

// withProblems adds to a balancer's status what troubles all of them.
func (p *Provider) withProblems(status provider.Status) provider.Status {
	status.Degraded = statefile.Join(status.Degraded, p.engine.currentUnknown().problem(), p.engine.files.Problems())
	return status
}

// Spec returns the spec that a balancer runs with, or nil if there is no such balancer.
func (p *Provider) Spec(id string) *provider.Spec {
	if b := p.engine.current()[id]; b != nil {
		return &b.Spec
	}
	return nil
}

// List returns every balancer, in order of ID.
func (p *Provider) List(context.Context) ([]provider.Ref, error) {
	var refs []provider.Ref
	for _, b := range p.engine.current().sorted() {
		refs = append(refs, b.Ref)
	}
	return refs, nil
}

// Ensure returns once HAProxy serves the balancer, and the state is on disk or the status says why not.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if request.ID == "" || len(request.ID) > maxIDLength {
		return provider.Status{}, fmt.Errorf("a balancer's ID must have from 1 to %d characters", maxIDLength)
	}
	if err := p.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	return p.submit(ctx, request.ID, &request)
}

// Delete removes a balancer and ends its connections.
func (p *Provider) Delete(ctx context.Context, unwanted provider.Balancer) error {
	_, err := p.submit(ctx, unwanted.ID, nil)
	return err
}

func (p *Provider) submit(ctx context.Context, id string, request *provider.Request) (provider.Status, error) {
	c := &change{id: id, request: request, abandoned: ctx.Done(), done: make(chan struct{})}
	if err := call(ctx, p.stopped, p.engine.changes, c, c.done); err != nil {
		return provider.Status{}, err
	}
	if c.err != nil {
		return provider.Status{}, c.err
	}
	return p.withProblems(c.status), nil
}

// Connected names the backends with open connections, in old workers too.
func (p *Provider) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	q := &query{id: ref.ID, done: make(chan struct{})}
	if err := call(ctx, p.stopped, p.engine.queries, q, q.done); err != nil {
		return nil, err
	}
	return slices.Sorted(maps.Keys(q.backends)), q.err
}

// call hands work to the engine and waits until it is done.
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
