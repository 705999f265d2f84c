package plugin

import (
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// lastBackends returns those of the targets that carry the binding's traffic, if no other backend
// would take it over. It goes by b for the targets, and by now, which may be a later reading, for the others.
func (b bindingView) lastBackends(targets sets.Set[string], now bindingView) []string {
	if now.binding.DeletionTimestamp != nil {
		return nil
	}
	if b.live == nil {
		return b.lastByStatus(targets, now)
	}
	// A peer's object is newer than the leader's view, so each backend must be up in both.
	now.live = b.live
	var leaving, staying []backend
	hosts := sets.New("")
	for _, backend := range b.backends {
		if targets.Has(backend.peer.Name) && b.mayCarryTraffic(backend) {
			leaving = append(leaving, backend)
			for _, host := range ptr.Deref(b.live[backend.peer.Name], v1alpha1.BackendStatus{}).Hosts {
				hosts.Insert(host.Name)
			}
		}
	}
	onlyLostLeave := !slices.ContainsFunc(leaving, func(backend backend) bool { return !backend.isLost() })
	for _, backend := range now.backends {
		if !targets.Has(backend.peer.Name) && now.canTakeOver(backend, onlyLostLeave) {
			staying = append(staying, backend)
		}
	}
	// Hosts may disagree, and the clients of each need a backend.
	for _, host := range sets.List(hosts) {
		passes := func(backend backend) bool { return !failsOn(b.live[backend.peer.Name], host) }
		if slices.ContainsFunc(staying, passes) {
			continue
		}
		var last []string
		for _, backend := range leaving {
			if host == "" || passes(backend) {
				last = append(last, backend.peer.Name)
			}
		}
		if len(last) > 0 {
			return last
		}
	}
	return nil
}

// mayBeNeeded returns the targets that only the health check keeps out, if no backend gets
// traffic. Any of them may be the one that passes next, such as a database's only primary.
func (b bindingView) mayBeNeeded(targets sets.Set[string]) (names []string) {
	for _, live := range b.live {
		if live.Ready {
			return nil
		}
	}
	for _, backend := range b.backends {
		name := backend.peer.Name
		if live := b.live[name]; targets.Has(name) && backend.isUpOrLost() && live != nil && live.Reason == v1alpha1.ReasonChecksFailing {
			names = append(names, name)
		}
	}
	return names
}

// mayCarryTraffic tells whether clients may depend on a backend. In doubt, they do.
func (b bindingView) mayCarryTraffic(backend backend) bool {
	live := b.live[backend.peer.Name]
	switch {
	case b.awaitsVerdict(backend):
		return true
	case live == nil || !backend.isUpOrLost():
		return false
	}
	// A check that fails closes the connections to that port. Any that are left go to a port that passes.
	return servesOrStandsBy(live) || live.Check == v1alpha1.CheckFailing && ptr.Deref(live.Connections, 0) > 0
}

func servesOrStandsBy(live *v1alpha1.BackendStatus) bool {
	return live.Ready || live.Reason == v1alpha1.ReasonStandby
}

// canTakeOver tells whether a backend would get the new connections, and go on doing so. In doubt, it does not.
func (b bindingView) canTakeOver(backend backend, fromLostPeers bool) bool {
	live := b.live[backend.peer.Name]
	if live == nil || !servesOrStandsBy(live) || !backend.isUpOrLost() {
		return false
	}
	if !backend.isLost() {
		return true
	}
	// A lost peer that no check vouches for may be dead, and KeepBackends drops it soon after another
	// is heard. It can stand in only for other lost peers.
	trusted := b.spec().OnLivenessLoss == v1alpha1.LivenessLossTrustHealthCheck && live.Check == v1alpha1.CheckPassing
	kept := live.Reason != ""
	return trusted || kept && fromLostPeers
}

// awaitsVerdict tells whether a peer is Ready, and the balancer has yet to let it in or turn it down.
func (b bindingView) awaitsVerdict(backend backend) bool {
	if b.live == nil || backend.state != stateReady || !backend.isUpOrLost() {
		return false
	}
	live := b.live[backend.peer.Name]
	return live == nil || !live.Ready && live.Check != v1alpha1.CheckFailing && slices.Contains(momentaryReasons, live.Reason)
}

// momentaryReasons are those that the leader gives for a Ready peer only for a moment. The others,
// among them a provider's own, say that it is skipped.
var momentaryReasons = []string{
	v1alpha1.ReasonChecksPending, v1alpha1.ReasonPending, v1alpha1.ReasonDraining, v1alpha1.ReasonNotReady, v1alpha1.ReasonReleased,
	v1alpha1.ReasonLeaseExpired, v1alpha1.ReasonUnreachable, v1alpha1.ReasonFlapping, v1alpha1.ReasonZeroWeight, v1alpha1.ReasonNotSelected,
}

// lacksVerdicts tells whether the binding has a health check whose verdicts cannot be seen.
func (b bindingView) lacksVerdicts() bool {
	for _, live := range b.live {
		if live.Check != "" {
			return false
		}
	}
	return b.spec().HealthCheck != nil
}

// whyVerdictsAreLost returns "" unless the verdicts are missing because of a fault. A healthy
// provider that gives none, such as a cloud or an older balancer host, must not block every drain.
func (b bindingView) whyVerdictsAreLost() string {
	conditions := b.binding.Status.Conditions
	degraded := meta.FindStatusCondition(conditions, v1alpha1.ConditionDegraded)
	programmed := meta.FindStatusCondition(conditions, v1alpha1.ConditionProgrammed)
	// ChecksUnknown takes the place of ProviderDegraded when both apply.
	faulty := degraded != nil && (degraded.Reason == v1alpha1.ReasonProviderDegraded || degraded.Reason == v1alpha1.ReasonChecksUnknown) ||
		programmed != nil && programmed.Reason == v1alpha1.ReasonProviderError
	for _, live := range b.live {
		faulty = faulty || live.Reason == v1alpha1.ReasonChecksUnknown
	}
	if !faulty || !b.lacksVerdicts() {
		return ""
	}
	for _, live := range b.live {
		if len(live.Hosts) > 0 {
			return live.Hosts[0].Message
		}
	}
	return ""
}

// failsOn tells whether one balancer host keeps a backend out.
func failsOn(live *v1alpha1.BackendStatus, host string) bool {
	return live != nil && slices.ContainsFunc(live.Hosts, func(h v1alpha1.BackendOnHost) bool {
		return h.Name == host && (h.Check == v1alpha1.CheckFailing || h.Check == v1alpha1.CheckPending)
	})
}

func (b backend) isLost() bool {
	return b.reason == v1alpha1.ReasonLeaseExpired || b.reason == v1alpha1.ReasonUnreachable
}

// isUpOrLost tells whether the peer's own object allows it traffic, under some onLivenessLoss.
func (b backend) isUpOrLost() bool {
	return (b.state == stateReady || b.isLost()) && ptr.Deref(b.peer.Spec.Weight, 1) > 0
}

// lastByStatus is lastBackends without the leader's view. It cannot tell who fails the balancer's check.
func (b bindingView) lastByStatus(targets sets.Set[string], now bindingView) []string {
	last := sets.List(b.servingByStatus().Intersection(targets))
	// status.skipped is truncated. When it is full, skipped peers may seem to serve, so go by the
	// server's count.
	if status := b.binding.Status; len(status.Skipped) >= bounds.Skipped && status.Backends != nil && int(status.Backends.Ready) <= len(last) {
		return last
	}
	if targets.IsSuperset(now.servingByStatus()) {
		return last
	}
	return nil
}

// servingByStatus returns the Ready peers, and the lost ones while the binding keeps them under
// onLivenessLoss: KeepBackends.
func (b bindingView) servingByStatus() sets.Set[string] {
	degraded := meta.FindStatusCondition(b.binding.Status.Conditions, v1alpha1.ConditionDegraded)
	keepsLost := degraded != nil && degraded.Reason == v1alpha1.ReasonLivenessLost
	names := sets.New[string]()
	for _, backend := range b.backends {
		if backend.isUpOrLost() && (keepsLost || !backend.isLost()) {
			names.Insert(backend.peer.Name)
		}
	}
	return names
}
