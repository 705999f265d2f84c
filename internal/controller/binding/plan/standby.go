package plan

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (p *Plan) markStandbys(selector labels.Selector) {
	// Other bindings share the slice.
	p.Backends = slices.Clone(p.Backends)
	for i, m := range p.History.seen.Members {
		p.Backends[i].Standby = m.Matches(selector)
	}
}

// Hosts is a set of the balancer hosts that gave one report, with a bit for each.
type Hosts uint64

// AllHosts stands in where there is no report, or no health check to report on.
const AllHosts = ^Hosts(0)

// Admitted returns the hosts on which the health check lets a backend in.
type Admitted func(backend string) Hosts

// Unchecked admits every backend everywhere.
func Unchecked(string) Hosts { return AllHosts }

// IdleStandbys returns a test for the standbys that get no connections only because other backends do.
// Each balancer host decides that for itself, so a standby is idle only if it is on all hosts that admit it.
func (a *Applied) IdleStandbys(admitted Admitted) func(*provider.Backend) bool {
	var served Hosts
	if a.Spec.BackupSelector != nil {
		for backend := range a.Usable() {
			if !backend.Standby && a.Offers(backend) {
				served |= admitted(backend.Name)
			}
		}
	}
	return func(backend *provider.Backend) bool { return backend.Standby && admitted(backend.Name)&^served == 0 }
}
