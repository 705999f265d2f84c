// Package provider is the contract between the binding controller and a load
// balancer. Package conformance tests an implementation against it.
//
// The rules for traffic are the same for every provider:
//
//   - New connections go only to backends that are Ready and have a weight above 0.
//   - With a health check, a backend also gets none before its first pass, or while it fails.
//     No other change brings a failing backend back. The one exception is [Spec.FailsOpen].
//   - A standby gets none while any other backend does.
//   - Other backends, and those no longer listed, keep their connections until
//     the drain timeout.
//   - Only the balancer's own health check closes connections sooner, and never
//     those of a Draining backend. See also [Spec.KeepsFailedConnections].
//   - A UDP flow keeps its backend while that gets new connections, and leaves it at once otherwise.
//   - Backends are added before others are removed.
//   - When two balancers want the same address and port, the one that has it keeps it.
package provider

import (
	"context"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Provider runs load balancers. Calls for different balancers may be concurrent;
// Get, Ensure and Delete for one balancer never are. Arguments are shared between
// balancers and calls: a provider may keep them but must not change them.
type Provider interface {
	// Check returns a *RefusedError if the provider cannot honour all of the
	// spec. It changes nothing and is called often, so it should not do I/O.
	Check(ctx context.Context, spec Spec) error

	// Get returns the balancer's status, or ErrNotFound. It ignores Backends.
	Get(ctx context.Context, balancer Balancer) (Status, error)

	// Ensure creates the balancer or makes it match the request. It is
	// idempotent. After a *RefusedError the balancer is as it was before.
	Ensure(ctx context.Context, request Request) (Status, error)

	// Delete removes the balancer, and succeeds if there is none. It ignores Backends.
	Delete(ctx context.Context, balancer Balancer) error
}

// Lister is a Provider that can list its balancers, so that those without a binding can be
// reported. List returns errors.ErrUnsupported if the provider learns only at run time that it
// cannot list.
type Lister interface {
	List(ctx context.Context) ([]Ref, error)
}

// ConnectionReporter is a Provider that can tell when a drain is over. Without
// it, every drain lasts its whole timeout.
type ConnectionReporter interface {
	// Connected names the backends that have open connections through the
	// balancer, including backends that are no longer listed. An absent balancer
	// has none. It may be called during any other call. Like List, it may return
	// errors.ErrUnsupported.
	Connected(ctx context.Context, ref Ref) ([]string, error)
}

// Watcher is a Provider that detects by itself when a balancer must be ensured again.
type Watcher interface {
	// Watch runs while this replica is the leader, and returns once ctx has ended. Each call
	// of changed leads to an Ensure with Resync set. changed never blocks.
	Watch(ctx context.Context, changed func(Ref))
}

// Request is what a balancer should become.
type Request struct {
	Balancer `json:",inline"`

	// Previous is the last spec that the provider accepted, if that differs from Spec.
	Previous *Spec `json:"previous,omitempty"`

	// Resync asks the provider to check the real balancer instead of any cached state, and to
	// repair drift.
	Resync bool `json:"resync,omitempty"`

	// PreserveBackends asks that a balancer which already exists keep the backends
	// that it has. Backends then applies only if the balancer must be created.
	PreserveBackends bool `json:"preserveBackends,omitempty"`
}

// Status is what a provider reports of a balancer.
type Status struct {
	// Name is the provider's own name for the balancer. Empty means its ID.
	Name string `json:"name,omitempty"`

	// Ingress lists where clients reach the balancer.
	Ingress []v1alpha1.Ingress `json:"ingress,omitempty"`

	// Skipped lists every backend of the request that the provider cannot use.
	Skipped []v1alpha1.SkippedBackend `json:"skipped,omitempty"`

	// Degraded, if not empty, tells the user which part of a working balancer is failing.
	Degraded string `json:"degraded,omitempty"`
}

// DefaultDrainTimeout is the drain timeout of a spec that sets none.
const DefaultDrainTimeout = 30 * time.Second

// QueueTimeout is how long a client waits while Spec.MaxConnectionsPerBackend leaves no room for it.
const QueueTimeout = 10 * time.Second
