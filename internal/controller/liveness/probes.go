package liveness

import (
	"context"
	"net/netip"
	"reflect"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// runningProbe checks one peer from a goroutine of its own, so that one that hangs delays no other.
type runningProbe struct {
	subject probeSubject
	stop    context.CancelFunc
	// verdict is nil before the first.
	verdict atomic.Pointer[v1alpha1.ProbeStatus]
}

// probeSubject is all that a probe depends on.
type probeSubject struct {
	peer    types.UID
	address netip.Addr
	ports   []v1alpha1.PeerPort
	spec    *v1alpha1.Probe
}

// probeVerdict keeps a peer's probe running as its spec says, and returns the verdict if there is one.
func (c *Controller) probeVerdict(ctx context.Context, key cache.ObjectName, peer *v1alpha1.PeerEndpoint) *v1alpha1.ProbeStatus {
	if peer.Spec.Probe == nil || len(peer.Spec.Addresses) == 0 {
		c.stopProbe(key)
		return nil
	}
	address, _ := netip.ParseAddr(peer.Spec.Addresses[0])
	subject := probeSubject{peer: peer.UID, address: address.Unmap(), ports: peer.Spec.Ports, spec: peer.Spec.Probe}
	c.mu.Lock()
	running := c.probes[key]
	c.mu.Unlock()
	if running == nil || !reflect.DeepEqual(running.subject, subject) {
		c.stopProbe(key)
		running = c.startProbe(ctx, key, subject, peer.Status.Probe)
	}
	return running.verdict.Load()
}

// startProbe begins from the stored verdict, so that a new leader disturbs nobody.
func (c *Controller) startProbe(ctx context.Context, key cache.ObjectName, subject probeSubject, stored *v1alpha1.ProbeStatus) *runningProbe {
	ctx, stop := context.WithCancel(ctx)
	running := &runningProbe{subject: subject, stop: stop}
	c.mu.Lock()
	c.probes[key] = running
	c.mu.Unlock()

	prober, err := probe.New(subject.spec, probe.Target{Address: subject.address, Ports: subject.ports, ClientCertificate: c.config.ProbeCertificate})
	if err != nil {
		running.verdict.Store(&v1alpha1.ProbeStatus{Result: v1alpha1.ProbeFailure, Message: err.Error()})
		return running
	}
	var initial v1alpha1.ProbeResult
	if stored != nil {
		initial = stored.Result
		running.verdict.Store(stored)
	}
	c.running.Go(func() {
		prober.Run(ctx, initial, func(verdict v1alpha1.ProbeStatus) {
			running.verdict.Store(&verdict)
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
