package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	defaultCallTimeout = 30 * time.Second
	// queryTimeout is that of Connected and Report. It is short because drains and status wait for the answers.
	queryTimeout = 2 * time.Second
)

var (
	// ErrNotLeader means that the provider was not called, because the term is over.
	ErrNotLeader = errors.New("this replica no longer leads")
	errInFlight  = errors.New("an earlier call to the provider has still not returned")
)

// Verb names a method of a provider, as the metrics do.
type Verb string

// The verbs. Caller.Do takes the first four.
const (
	Check     Verb = "check"
	Get       Verb = "get"
	Ensure    Verb = "ensure"
	Delete    Verb = "delete"
	List      Verb = "list"
	Connected Verb = "connected"
	Report    Verb = "report"
)

// Caller is the one way to call a provider, for one term. It applies the allow list and
// the deadline, turns a panic into an error, and never lets two calls of Get, Ensure
// or Delete for one balancer overlap.
type Caller struct {
	// Name is the one under which the provider is configured.
	Name     string
	Provider *Provider
	// Leading is asked before each call. A process that resumes from a freeze
	// runs for a while before the context of its term ends.
	Leading func() bool
	// Observe is told of each call that reached the provider.
	Observe func(name string, verb Verb, err error, took time.Duration)
}

// Call is a call of Check, Get, Ensure or Delete.
type Call struct {
	Verb Verb
	provider.Request
	// Source is the binding's spec that Request.Spec was made from. The allow list judges it.
	Source *v1alpha1.LBBindingSpec
	// Allow is the provider's allow list. It comes with each call because an LBProvider's can change.
	Allow *Allow
	// AllowedBefore skips the allow list, so that a balancer goes on following
	// its peers, and can be deleted, after the list has been narrowed.
	AllowedBefore bool
}

// Do makes a call. It returns a *provider.RefusedError if the allow list forbids it.
func (c *Caller) Do(ctx context.Context, call Call) (provider.Status, error) {
	if !call.AllowedBefore {
		if err := call.Allow.Check(call.Namespace, call.Source); err != nil {
			return provider.Status{}, err
		}
	}
	return invoke(ctx, c, call.Verb, call.ID, func(ctx context.Context) (status provider.Status, _ error) {
		switch p := c.Provider.Provider; call.Verb {
		case Check:
			return status, p.Check(ctx, call.Spec)
		case Get:
			return p.Get(ctx, call.Balancer)
		case Ensure:
			return p.Ensure(ctx, call.Request)
		case Delete:
			return status, p.Delete(ctx, call.Balancer)
		}
		return status, errors.ErrUnsupported
	})
}

// Connected names the backends that have open connections through a balancer, or returns errors.ErrUnsupported.
func (c *Caller) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	if reporter, ok := c.Provider.Provider.(provider.ConnectionReporter); ok {
		return invoke(ctx, c, Connected, ref.ID, func(ctx context.Context) ([]string, error) { return reporter.Connected(ctx, ref) })
	}
	return nil, errors.ErrUnsupported
}

// Watch runs a provider.Watcher until ctx ends. For other providers it returns at once.
func (c *Caller) Watch(ctx context.Context, changed func(provider.Ref)) {
	if watcher, ok := c.Provider.Provider.(provider.Watcher); ok {
		defer recoverInto(ctx, new(error))
		watcher.Watch(ctx, changed)
	}
}

// ReportsBackends tells whether the provider is a provider.BackendReporter.
func (c *Caller) ReportsBackends() bool {
	_, ok := c.Provider.Provider.(provider.BackendReporter)
	return ok
}

// ReportBackends returns what each of a balancer's hosts sees of its backends, or errors.ErrUnsupported.
func (c *Caller) ReportBackends(ctx context.Context, ref provider.Ref) ([]provider.HostReport, error) {
	if reporter, ok := c.Provider.Provider.(provider.BackendReporter); ok {
		return invoke(ctx, c, Report, ref.ID, func(ctx context.Context) ([]provider.HostReport, error) { return reporter.ReportBackends(ctx, ref) })
	}
	return nil, errors.ErrUnsupported
}

// WatchBackends watches a provider.BackendReporter until ctx ends. For other providers it returns at once.
func (c *Caller) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	if reporter, ok := c.Provider.Provider.(provider.BackendReporter); ok {
		defer recoverInto(ctx, new(error))
		reporter.WatchBackends(ctx, changed)
	}
}

// PlaceLister is a provider that keeps its balancers in places, such as balancer
// hosts, that another provider may use too. Each then lists the other's balancers.
type PlaceLister interface {
	// ListByPlace returns the balancers of the places that it can reach. A place has
	// the same name for every provider that asks at the same time.
	ListByPlace(ctx context.Context) (map[string][]provider.Ref, error)
	// Places names all of the provider's places, or fails.
	Places(ctx context.Context) ([]string, error)
}

// privatePlace has all balancers of a provider that is no PlaceLister. No other provider uses it.
const privatePlace = ""

// List returns the provider's balancers by place, or errors.ErrUnsupported.
func (c *Caller) List(ctx context.Context) (map[string][]provider.Ref, error) {
	switch lister := c.Provider.Provider.(type) {
	case PlaceLister:
		return invoke(ctx, c, List, "", lister.ListByPlace)
	case provider.Lister:
		refs, err := invoke(ctx, c, List, "", lister.List)
		return map[string][]provider.Ref{privatePlace: refs}, err
	}
	return nil, errors.ErrUnsupported
}

// MayUse tells whether the provider keeps balancers in a place that another provider
// listed. If the provider cannot be asked, the answer is yes.
func (c *Caller) MayUse(ctx context.Context, place string) bool {
	lister, ok := c.Provider.Provider.(PlaceLister)
	if !ok || place == privatePlace {
		return false
	}
	places, err := invoke(ctx, c, List, "", lister.Places)
	return err != nil || slices.Contains(places, place)
}

// invoke runs f in a goroutine, so that the deadline applies even if the provider ignores it.
func invoke[T any](ctx context.Context, c *Caller, verb Verb, id string, f func(context.Context) (T, error)) (value T, err error) {
	if ctx.Err() != nil || !c.Leading() {
		return value, ErrNotLeader
	}
	exclusive := verb == Get || verb == Ensure || verb == Delete
	if exclusive {
		if _, busy := c.Provider.inFlight.LoadOrStore(id, struct{}{}); busy {
			return value, errInFlight
		}
	}
	timeout := cmp.Or(c.Provider.CallTimeout, defaultCallTimeout)
	if verb == Connected || verb == Report {
		timeout = queryTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	start := time.Now()
	defer func() { c.Observe(c.Name, verb, err, time.Since(start)) }()

	// These two belong to the goroutine until done is closed.
	var result T
	var failure error
	done := make(chan struct{})
	go func() {
		defer close(done)
		if exclusive {
			defer c.Provider.inFlight.Delete(id)
		}
		defer recoverInto(ctx, &failure)
		result, failure = f(ctx)
	}()
	select {
	case <-done:
		return result, failure
	case <-ctx.Done():
	}
	// Wait a little longer: a provider that honours the deadline says what it was waiting for.
	select {
	case <-done:
		if errors.Is(failure, context.DeadlineExceeded) {
			failure = fmt.Errorf("the provider did not finish within %v: %w", timeout, failure)
		}
		return result, failure
	case <-time.After(min(timeout, time.Second)):
		return value, fmt.Errorf("the provider did not finish within %v", timeout)
	}
}

func recoverInto(ctx context.Context, err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("the provider panicked: %v", cause)
		klog.FromContext(ctx).Error(*err, "Recovered from a panic", "stack", string(debug.Stack()))
	}
}
