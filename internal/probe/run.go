package probe

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Run checks at once and then every period, until ctx ends. It calls changed,
// from its own goroutine, whenever the verdict is no longer the last one.
//
// The verdict starts as initial, so that a restart need not disturb a known
// target. With an empty one there is no traffic to protect, and the first failure
// is a verdict.
func (p *Prober) Run(ctx context.Context, initial v1alpha1.ProbeResult, changed func(v1alpha1.ProbeStatus)) {
	state := verdict{result: initial, failureThreshold: p.failureThreshold, successThreshold: p.successThreshold}
	p.Repeat(ctx, func(status v1alpha1.ProbeStatus) {
		if state.observe(status.Result) {
			changed(status)
		}
	})
}

// Thresholds returns how many checks in a row change a verdict, for callers of Repeat.
func (p *Prober) Thresholds() (failures, successes int32) {
	return p.failureThreshold, p.successThreshold
}

// Repeat checks at once and then every period, until ctx ends, and hands over every result.
func (p *Prober) Repeat(ctx context.Context, checked func(v1alpha1.ProbeStatus)) {
	// Probes that start together drift apart by a shorter first period.
	period := p.period - rand.N(p.period/2)
	timer := time.NewTimer(period)
	defer timer.Stop()
	for {
		status := p.Check(ctx)
		if ctx.Err() != nil {
			return
		}
		checked(status)
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
			timer.Reset(p.period)
		}
	}
}

// verdict applies the thresholds to a series of results.
type verdict struct {
	failureThreshold, successThreshold int32

	result v1alpha1.ProbeResult
	last   v1alpha1.ProbeResult
	// repeats counts results in a row that equal last; failures, those of either failing kind.
	repeats, failures int64
}

// observe takes the next result, and reports whether it has become the verdict.
func (v *verdict) observe(result v1alpha1.ProbeResult) bool {
	if result != v.last {
		v.last, v.repeats = result, 0
	}
	v.repeats++
	v.failures++
	if result == v1alpha1.ProbeSuccess {
		v.failures = 0
	}

	var decided bool
	switch {
	case result == v.result:
	case result == v1alpha1.ProbeSuccess:
		decided = v.repeats >= int64(v.successThreshold)
	case v.result == "":
		decided = true
	case v.result == v1alpha1.ProbeSuccess:
		decided = v.failures >= int64(v.failureThreshold)
	default:
		// A target that alternates between refusing and hanging must not cause a write each time.
		decided = v.repeats >= int64(v.failureThreshold)
	}
	if decided {
		v.result = result
	}
	return decided
}
