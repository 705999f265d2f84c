package config

import (
	"context"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Provider is a configured provider. One value serves every term of a process.
type Provider struct {
	provider.Provider
	Allow Allow

	// Workers bounds the bindings that are worked on at once. Zero means 32.
	Workers int
	// CallTimeout is the deadline of each call. Zero means 30 seconds.
	CallTimeout time.Duration
	// TargetsInstances says that backends are incomplete without their Nodes' provider IDs.
	TargetsInstances bool
	// Volatile says that the balancers end with this process.
	Volatile bool

	// Busy has the IDs of the balancers with a call in flight. A call that ignores
	// its deadline can outlast its worker, and even its term.
	Busy sync.Map
}

// PlaceLister is a provider that keeps its balancers in places, such as balancer
// hosts, that another provider may use too. Each then lists the other's balancers.
type PlaceLister interface {
	// ListByPlace returns the balancers of the places within reach. A place has the
	// same name for every provider that asks at the same time.
	ListByPlace(ctx context.Context) (map[string][]provider.Ref, error)
	// Places names all of the provider's places, or fails.
	Places(ctx context.Context) ([]string, error)
}
