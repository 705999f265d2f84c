package probe

import (
	"context"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// RunWithCauses is Run with no initial verdict. It also calls changed when a failing target has
// failed with one new message for steadyTime, as a server does that first refuses connections and
// then answers 503. A message that keeps changing, say with the time in it, causes no calls.
func (p *Prober) RunWithCauses(ctx context.Context, steadyTime time.Duration, changed func(v1alpha1.ProbeStatus)) {
	state := verdict{failureThreshold: p.failureThreshold, successThreshold: p.successThreshold}
	var (
		reported, last string
		lastSince      time.Time
	)
	p.Repeat(ctx, func(status v1alpha1.ProbeStatus) {
		if status.Message != last {
			last, lastSince = status.Message, time.Now()
		}
		stillFails := state.result != v1alpha1.ProbeSuccess && status.Result != v1alpha1.ProbeSuccess
		if state.observe(status.Result) || stillFails && last != reported && time.Since(lastSince) >= steadyTime {
			reported = status.Message
			changed(status)
		}
	})
}
