package cloud

import (
	"context"
	"io"

	corev1 "k8s.io/api/core/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// ReasonNotInBalancer is the reason for a skipped backend that was passed to the cloud, but
// that the cloud's balancer sends no traffic to.
const ReasonNotInBalancer = "NotInBalancer"

// Guard wraps the calls that change a balancer. It is for a cloud whose provider
// can report success after doing only part of the work.
type Guard interface {
	// Apply runs apply, which ensures or updates the balancer, and then repairs or
	// reports what that left undone. It may run apply again. It may also return a
	// *provider.RefusedError without running it.
	Apply(ctx context.Context, call Call, apply func() error) (Findings, error)

	// Delete runs remove, which deletes the balancer.
	Delete(ctx context.Context, call Call, remove func() error) error
}

// Call describes one call to a cloud.
type Call struct {
	provider.Request

	// CloudName is the cloud's name for the balancer.
	CloudName string
	// Service is what the cloud will be given. A Guard may change it.
	Service *corev1.Service
	Nodes   []*corev1.Node
	// PreviouslyUnused is the Findings.Unused of the last call that succeeded.
	PreviouslyUnused map[string]string
}

// Findings are the differences between the requested and the actual balancer that a Guard
// could not repair.
type Findings struct {
	// Unused maps the provider ID of each Node that gets no traffic to the reason.
	Unused map[string]string
	// Problems make the binding Degraded.
	Problems []string
}

// GuardFactory builds a Guard from the cloud's configuration file, which is nil if
// there is none. The Guard calls resync to have a balancer ensured again.
type GuardFactory func(ctx context.Context, config io.Reader, resync func(provider.Ref)) (Guard, error)

var guardFactories = map[string]GuardFactory{}

// RegisterGuard gives the named cloud a Guard. Call it from an init function.
func RegisterGuard(cloud string, factory GuardFactory) {
	guardFactories[cloud] = factory
}

// noGuard is the Guard of a cloud that has registered none. It checks nothing.
type noGuard struct{}

func (noGuard) Apply(_ context.Context, _ Call, apply func() error) (Findings, error) {
	return Findings{}, apply()
}

func (noGuard) Delete(_ context.Context, _ Call, remove func() error) error { return remove() }

var _ provider.Watcher = (*Provider)(nil)

// Watch passes on the Guard's requests for a resync.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	p.changed.Store(&changed)
	<-ctx.Done()
	p.changed.CompareAndSwap(&changed, nil)
}

// resync does nothing while this replica is not the leader. No request is lost, because a new
// leader ensures every balancer.
func (p *Provider) resync(ref provider.Ref) {
	if changed := p.changed.Load(); changed != nil {
		(*changed)(ref)
	}
}
