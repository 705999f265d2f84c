package liveness

import (
	"context"
	"net/netip"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// runningProbe probes one peer in its own goroutine, so that a peer that hangs delays no other.
type runningProbe struct {
	inputs probeInputs
	stop   context.CancelFunc
	// verdict is nil until there is a result.
	verdict atomic.Pointer[timedVerdict]
}

// timedVerdict is a verdict with its age, which a flapping peer's delay is measured against.
type timedVerdict struct {
	v1alpha1.ProbeStatus
	// since is when the verdict was reached. It is zero for a probe's first verdict, which is
	// therefore never delayed: the peer may have served its delay under the previous leader.
	since time.Time
}

// delayLeft returns how much longer a flapping peer must pass its probe before that is recorded.
func (v *timedVerdict) delayLeft(mark *v1alpha1.FlappingStatus, now time.Time) time.Duration {
	if mark == nil || v.Result != v1alpha1.ProbeSuccess {
		return 0
	}
	return v.since.Add(time.Duration(mark.DelaySeconds) * time.Second).Sub(now)
}

// probeInputs is all that a probe depends on. When any of it changes, the probe is restarted.
type probeInputs struct {
	peer    types.UID
	address netip.Addr
	ports   []v1alpha1.PeerPort
	spec    *v1alpha1.Probe
}

// syncProbe starts, restarts or stops a peer's probe to match its spec, and returns the latest
// verdict, if there is one and it is due.
func (c *Controller) syncProbe(ctx context.Context, key cache.ObjectName, peer *v1alpha1.PeerEndpoint) *v1alpha1.ProbeStatus {
	if peer.Spec.Probe == nil || len(peer.Spec.Addresses) == 0 {
		c.stopProbe(key)
		return nil
	}
	address, _ := netip.ParseAddr(peer.Spec.Addresses[0])
	inputs := probeInputs{peer: peer.UID, address: address.Unmap(), ports: peer.Spec.Ports, spec: peer.Spec.Probe}
	c.mu.Lock()
	running := c.probes[key]
	c.mu.Unlock()
	if running == nil || !reflect.DeepEqual(running.inputs, inputs) {
		c.stopProbe(key)
		running = c.startProbe(ctx, key, inputs, peer.Status.Probe)
	}
	verdict := running.verdict.Load()
	if verdict == nil {
		return nil
	}
	if left := verdict.delayLeft(peer.Status.Flapping, time.Now()); left > 0 {
		c.queue.AddAfter(key, left)
		return nil
	}
	return &verdict.ProbeStatus
}

// startProbe starts from the stored verdict, so that a change of leader changes no peer's status.
func (c *Controller) startProbe(ctx context.Context, key cache.ObjectName, inputs probeInputs, stored *v1alpha1.ProbeStatus) *runningProbe {
	ctx, stop := context.WithCancel(ctx)
	running := &runningProbe{inputs: inputs, stop: stop}
	c.mu.Lock()
	c.probes[key] = running
	c.mu.Unlock()

	prober, err := probe.New(inputs.spec, probe.Target{Address: inputs.address, Ports: inputs.ports, ClientCertificate: c.config.ProbeCertificate})
	if err != nil {
		running.verdict.Store(&timedVerdict{ProbeStatus: v1alpha1.ProbeStatus{Result: v1alpha1.ProbeFailure, Message: err.Error()}})
		return running
	}
	var initial v1alpha1.ProbeResult
	if stored != nil {
		initial = stored.Result
		running.verdict.Store(&timedVerdict{ProbeStatus: *stored})
	}
	c.running.Go(func() {
		first := true
		prober.Run(ctx, initial, func(status v1alpha1.ProbeStatus) {
			verdict := &timedVerdict{ProbeStatus: status}
			if !first {
				verdict.since = time.Now()
			}
			first = false
			running.verdict.Store(verdict)
			c.queue.Add(key)
		})
	})
	return running
}

func (c *Controller) stopProbe(key cache.ObjectName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if running := c.probes[key]; running != nil {
		running.stop()
		delete(c.probes, key)
	}
}
