package plan

import (
	"cmp"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// For completes the plan for a spec. Of the backends with one destination only one takes traffic.
func (p Plan) For(source *v1alpha1.LBBindingSpec, targetsInstances bool) *Plan {
	p.Source, p.Spec = source, convert.Spec(source)
	s := p.History.seen
	if source.BackupSelector != nil {
		p.markStandbys(convert.Standbys(source))
	}
	// The indexes are in order of name, which settles a tie.
	candidates := slices.SortedStableFunc(slices.Values(s.SharingAddresses()), func(a, b int) int {
		return cmp.Or(cmp.Compare(p.precedence(a), p.precedence(b)), s.Members[a].Created.Compare(s.Members[b].Created))
	})
	p.Backends, p.Duplicates = convert.MuteDuplicates(p.Backends, candidates, &p.Spec, targetsInstances)
	return &p
}

// precedence is lowest for the backend that should win among duplicates.
func (p *Plan) precedence(i int) int {
	switch backend := &p.Backends[i]; {
	case backend.State != provider.BackendReady || backend.Weight == 0:
		return 3
	case p.History.seen.Members[i].Signal == membership.Lost:
		// It is Ready only because onLivenessLoss keeps it.
		return 2
	case backend.Standby:
		return 1
	default:
		return 0
	}
}
