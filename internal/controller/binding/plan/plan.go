// Package plan computes the balancer that a binding should have, from its spec, a
// snapshot of its members, its History and the time. Every function is pure.
package plan

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// TimeSlack allows for the times of conditions, which are rounded down to whole seconds.
const TimeSlack = time.Second

// Plan is the balancer that a binding should have. Make chooses the backends, and For adds the rest.
type Plan struct {
	// Backends is sorted by name, and may be shared with other plans.
	Backends []provider.Backend
	// Kept counts the lost members that KeepBackends keeps Ready, and Trusted those that TrustHealthCheck does.
	Kept, Trusted int
	History       History

	// Source is the binding's spec, and Spec is the same as providers take it.
	Source *v1alpha1.LBBindingSpec
	Spec   provider.Spec
	// Duplicates are the backends that were given weight 0 because another has their address and ports.
	Duplicates []v1alpha1.SkippedBackend
}

// History is what one plan of a binding passes to the next, for onLivenessLoss: KeepBackends.
type History struct {
	// seen is what the last plan was made from. Nil means that any member may have been heard.
	seen *membership.Snapshot
	// trusted says that the last plan had lost members that were Ready by TrustHealthCheck.
	trusted bool
	// keepFrom, unless it is zero, says that members lost since then are being kept.
	keepFrom time.Time
	// KeepUntil, unless it is zero, is when keeping ends because a member was heard again.
	KeepUntil time.Time
}

// PolicyFor returns the onLivenessLoss of a plan for the spec planned, which differs from the binding's own
// spec while an edit is refused. An edit to the policy takes effect even then, because no provider sees
// it. But TrustHealthCheck relies on its spec's health check, so it begins and ends only with that spec.
func PolicyFor(planned, own *v1alpha1.LBBindingSpec) v1alpha1.LivenessLossPolicy {
	const trust = v1alpha1.LivenessLossTrustHealthCheck
	switch {
	case planned.OnLivenessLoss == trust && planned.HealthCheck == nil:
		// Validation rules this out.
		return v1alpha1.LivenessLossKeepBackends
	case planned.OnLivenessLoss == trust || own.OnLivenessLoss == trust:
		return planned.OnLivenessLoss
	}
	return own.OnLivenessLoss
}

// Make chooses a plan's backends.
//
// With KeepBackends, lost members are kept once the last member that was heard is lost too. If
// that member instead leaves on purpose, the monitoring works, so the earlier losses were real.
// With TrustHealthCheck each lost member stays Ready, and the balancer's check alone decides.
func Make(s *membership.Snapshot, policy v1alpha1.LivenessLossPolicy, past History, now time.Time) Plan {
	p := Plan{Backends: s.Backends, History: History{seen: s}}
	if policy == v1alpha1.LivenessLossTrustHealthCheck && !s.LastLoss.IsZero() {
		p.Trusted = p.makeReady(func(m *membership.Member) bool { return m.Keepable })
		p.History.trusted = p.Trusted > 0
		return p
	}
	if p.History = past.Next(s, policy, now); !p.History.keepFrom.IsZero() {
		p.Kept = p.makeReady(p.History.Keeps)
	}
	return p
}

// Next returns the History of the plan that Make would choose, unless that trusts the health check with lost members.
func (h History) Next(s *membership.Snapshot, policy v1alpha1.LivenessLossPolicy, now time.Time) History {
	next, from := History{seen: s}, h.keepFrom
	if from.IsZero() && !s.Heard && (h.trusted || s.LostSince(h.seen)) {
		from = s.OutageStart
	}
	if policy == v1alpha1.LivenessLossRemoveBackends || from.IsZero() || s.LastLoss.Before(from) {
		return next
	}
	if s.Heard {
		// One member is back. The others get one more window, such as a lease duration, to follow.
		until := cmp.Or(h.KeepUntil, s.FirstHeard.Add(s.Window))
		if !now.Before(until) {
			return next
		}
		next.KeepUntil = until
	}
	next.keepFrom = from
	return next
}

// MayKeepNext is false if the next History cannot keep a member. It needs no snapshot, only whether any member is heard.
func (h History) MayKeepNext(m *membership.Member, anyHeard bool) bool {
	if !h.keepFrom.IsZero() {
		return h.Keeps(m)
	}
	return !anyHeard && (h.trusted || h.seen == nil || h.seen.Heard)
}

// makeReady makes the chosen members' backends Ready, and counts them.
func (p *Plan) makeReady(chosen func(*membership.Member) bool) (count int) {
	// Other bindings share the slice.
	p.Backends = slices.Clone(p.Backends)
	for i, m := range p.History.seen.Members {
		if chosen(m) {
			p.Backends[i].State = provider.BackendReady
			count++
		}
	}
	return count
}

// Keeps tells whether a member is lost and still gets traffic.
func (h History) Keeps(m *membership.Member) bool {
	return m.Keepable && !h.keepFrom.IsZero() && !m.Since.Before(h.keepFrom)
}

// Recall rebuilds a binding's history for a new leader. The binding's status tells
// whether it had ready backends, and since when, if at all, it was keeping lost ones.
func Recall(s *membership.Snapshot, hadReady bool, keepingSince time.Time) History {
	switch {
	case !keepingSince.IsZero() && s.LastLoss.Add(s.Window+TimeSlack).After(keepingSince):
		return History{seen: s, keepFrom: s.OutageStart}
	case hadReady && keepingSince.IsZero():
		// Any losses may be ones that the last leader never acted on.
		return History{}
	}
	return History{seen: s}
}

// AnyReady tells whether any backend is Ready.
func (p *Plan) AnyReady() bool {
	return slices.ContainsFunc(p.Backends, func(b provider.Backend) bool { return b.State == provider.BackendReady })
}

// EndsAdoption tells whether the plan may replace the backends of an adopted balancer. That
// takes a Ready backend, and not a lost one whose health check has yet to be tried.
func (p *Plan) EndsAdoption() bool {
	if p.Trusted > 0 {
		return (&Plan{Backends: p.History.seen.Backends}).AnyReady()
	}
	return p.AnyReady()
}

// Drops tells whether the plan no longer lists some backend of an earlier one.
func (p *Plan) Drops(earlier *Plan) bool {
	return slices.ContainsFunc(earlier.Backends, func(b provider.Backend) bool {
		_, listed := membership.IndexOf(p.Backends, b.Name)
		return !listed
	})
}

// idSpace and the derivation in RefOf must never change: every existing balancer would be orphaned.
var idSpace = uuid.NewSHA1(uuid.NameSpaceDNS, []byte(v1alpha1.GroupName))

// RefOf returns the identity of a binding's balancer.
func RefOf(clusterName, namespace, name string) provider.Ref {
	id := uuid.NewSHA1(idSpace, []byte(strings.Join([]string{clusterName, namespace, name}, "/")))
	return provider.Ref{ID: id.String(), Namespace: namespace, Name: name}
}
