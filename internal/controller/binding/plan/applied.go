package plan

import (
	"iter"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Applied is a plan that the provider has accepted, with its answer. It is immutable.
type Applied struct {
	*Plan
	Status provider.Status
	// Adopted means that the balancer has kept the backends that it had, in place of the plan's.
	Adopted bool
}

// Skipped returns the backends that the plan or the provider leaves out.
func (a *Applied) Skipped() []v1alpha1.SkippedBackend {
	return slices.Concat(a.Duplicates, a.Status.Skipped)
}

// Usable yields the backends that are not skipped, in order of name.
func (a *Applied) Usable() iter.Seq[*provider.Backend] {
	skipped := sets.New[string]()
	for _, backend := range a.Skipped() {
		skipped.Insert(backend.Name)
	}
	return func(yield func(*provider.Backend) bool) {
		for i := range a.Backends {
			if !skipped.Has(a.Backends[i].Name) && !yield(&a.Backends[i]) {
				return
			}
		}
	}
}

// Offers tells whether a usable backend gets new connections, if the balancer's health check lets it and it is no idle standby.
func (a *Applied) Offers(backend *provider.Backend) bool {
	return backend.State == provider.BackendReady && backend.Weight > 0 && !a.Adopted
}

// Counts counts the usable backends, as if none failed a health check.
func (a *Applied) Counts() *v1alpha1.BackendCounts {
	var counts v1alpha1.BackendCounts
	idle := a.IdleStandbys(Unchecked)
	for backend := range a.Usable() {
		counts.Total++
		switch {
		case a.Offers(backend) && !idle(backend):
			counts.Ready++
		case backend.State == provider.BackendDraining:
			counts.Draining++
		}
	}
	return &counts
}
