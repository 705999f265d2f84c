// Package verdict judges what a provider reports of a balancer's health check: which
// backends get new connections, and what has changed. It has no lock, does no I/O and reads no clock.
package verdict

import (
	"cmp"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// bestLast orders the verdicts that different balancer hosts give one backend.
var bestLast = []v1alpha1.CheckVerdict{v1alpha1.CheckFailing, v1alpha1.CheckPending, v1alpha1.CheckUnchecked, v1alpha1.CheckPassing}

// Verdict is what the balancer hosts together say of one backend.
type Verdict struct {
	// Check is the best of their verdicts. It is empty if none of them has the backend.
	Check v1alpha1.CheckVerdict
	// Error is the check's error on the first host where it fails.
	Error string
	// passesOn and failsOn are the first hosts with those verdicts, or nil.
	passesOn, failsOn *string
	admittedOn        plan.Hosts
}

// Admits tells whether the check lets the backend have new connections on some host.
func (v Verdict) Admits() bool {
	return v.Check == v1alpha1.CheckPassing || v.Check == v1alpha1.CheckUnchecked
}

// Fails tells whether the backend fails on every host that reports on it.
func (v Verdict) Fails() bool { return v.Check == v1alpha1.CheckFailing }

// Merge returns the verdicts by backend, or nil if no host reports. A host that does not report has no say.
func Merge(hosts []provider.HostReport) map[string]Verdict {
	var merged map[string]Verdict
	for i, host := range hosts {
		if host.Unknown != "" {
			continue
		}
		if merged == nil {
			merged = make(map[string]Verdict, len(host.Backends))
		}
		name := new(host.Host)
		for _, backend := range host.Backends {
			v := merged[backend.Name]
			if slices.Index(bestLast, backend.Check) > slices.Index(bestLast, v.Check) {
				v.Check = backend.Check
			}
			if (Verdict{Check: backend.Check}).Admits() {
				// Beyond 64, hosts share bits. A standby that only one of them uses may then count as idle.
				v.admittedOn |= 1 << (i % 64)
			}
			switch {
			case backend.Check == v1alpha1.CheckPassing && v.passesOn == nil:
				v.passesOn = name
			case backend.Check == v1alpha1.CheckFailing && v.failsOn == nil:
				v.failsOn, v.Error = name, cmp.Or(backend.Message, "the balancer gives no reason")
			}
			merged[backend.Name] = v
		}
	}
	return merged
}

// Admitted tells by the verdicts where each backend is let in.
func Admitted(verdicts map[string]Verdict) plan.Admitted {
	return func(backend string) plan.Hosts { return verdicts[backend].admittedOn }
}

// Summary is what one report means for one plan. It is immutable.
type Summary struct {
	Backends map[string]Verdict
	Counts   v1alpha1.BackendCounts
	// FirstFailing and FirstPending name the first backends that only the check keeps
	// from getting connections: by failing, or by having no verdict yet.
	FirstFailing, FirstPending string
	// Disagreement, unless it is empty, describes a backend on which hosts have disagreed for too long.
	Disagreement string
	// FailingOpen says that the backends get connections although the check admits none. Counts has them as ready.
	FailingOpen bool
	// AllFailing, unless it is empty, describes the failures that make the balancer fail open.
	AllFailing string
}

func summarize(applied *plan.Applied, verdicts map[string]Verdict) *Summary {
	s := &Summary{Backends: verdicts, Counts: *applied.Counts()}
	s.Counts.Ready = 0
	idle := applied.IdleStandbys(Admitted(verdicts))
	for backend := range applied.Usable() {
		v := verdicts[backend.Name]
		if backend.State == provider.BackendReady && v.Fails() {
			s.Counts.Failing++
		}
		switch {
		case !applied.Offers(backend):
		case v.Fails():
			s.FirstFailing = cmp.Or(s.FirstFailing, backend.Name)
		case !v.Admits():
			s.FirstPending = cmp.Or(s.FirstPending, backend.Name)
		case !idle(backend):
			s.Counts.Ready++
		}
	}
	if s.FailingOpen = FailingOpen(applied, verdicts); s.FailingOpen {
		s.Counts.Ready = applied.Counts().Ready
	}
	return s
}

// FailingOpen tells whether a balancer sends to all of its backends because the check admits none of them.
func FailingOpen(applied *plan.Applied, verdicts map[string]Verdict) bool {
	if !applied.Spec.FailsOpen() {
		return false
	}
	for backend := range applied.Usable() {
		if applied.Offers(backend) && verdicts[backend.Name].Admits() {
			return false
		}
	}
	return true
}
