package provider

import (
	"context"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// BackendReporter is a Provider that can tell what its balancers see of their backends.
// Without it, status counts every Ready backend as one that gets connections.
type BackendReporter interface {
	// ReportBackends returns a report from each machine that runs the balancer, or ErrNotFound.
	// It may be called during any other call. Like List, it may return errors.ErrUnsupported.
	ReportBackends(ctx context.Context, ref Ref) ([]HostReport, error)

	// WatchBackends runs while this replica is the leader, and returns once ctx has ended. It calls
	// changed within half a second of a change of verdict, but not for a change of connections.
	// It also calls it once it notices that a balancer host has started or stopped reporting, which
	// can take several seconds if the host is silent. changed never blocks.
	WatchBackends(ctx context.Context, changed func(Ref))
}

// HostReport is what one machine sees of a balancer's backends.
type HostReport struct {
	// Host names the machine. It is empty if the provider has only one.
	Host string `json:"host,omitempty"`

	// Unknown, if not empty, says why this machine gave no report. Backends is then empty.
	Unknown string `json:"unknown,omitempty"`

	// Backends is sorted by name. It has every backend of the last request that
	// was not skipped, and any other that still has open connections.
	Backends []BackendReport `json:"backends,omitempty"`
}

// BackendReport is what one machine sees of one backend.
type BackendReport struct {
	Name string `json:"name"`

	// Check is the verdict of the health check, whatever the backend's state and weight. A backend
	// that is checked once for each listener has the worst of those verdicts.
	// It is empty for a backend that is no longer listed.
	Check v1alpha1.CheckVerdict `json:"check,omitempty"`

	// Message says why the check fails. It never quotes what the backend sent.
	Message string `json:"message,omitempty"`

	// Connections is the number that are open.
	Connections int32 `json:"connections,omitempty"`
}
