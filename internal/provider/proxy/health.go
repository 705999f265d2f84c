package proxy

import (
	"context"
	"net/netip"
	"reflect"

	"github.com/pires/go-proxyproto"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// health is the state of one server's check.
type health struct {
	// verdict is empty while the server is Unlisted.
	verdict
	check check
	// stop is nil unless the check is running.
	stop context.CancelFunc
}

// check is all that a running check depends on, besides the server's address.
type check struct {
	spec          *v1alpha1.Probe
	port          uint16
	proxyProtocol bool
}

func (h *health) stopCheck() {
	if h.stop != nil {
		h.stop()
		h.stop = nil
	}
}

func (p *pool) cutIfFailing(s *server) {
	if s.health.failing() && s.CutsOnFailedCheck() && !p.spec.Load().KeepsFailedConnections() {
		s.cut()
	}
}

// updateHealthCheck starts, replaces or stops the check of a server that is about to become
// next. A replaced check keeps its verdict. The caller must have locked p.mu.
func (p *pool) updateHealthCheck(s *server, next hostlb.Server) {
	h, spec := &s.health, p.spec.Load()
	keepsTraffic := s.weight > 0 && next.EffectiveWeight() > 0
	switch {
	case next.State == hostlb.Unlisted:
		h.stopCheck()
		h.verdict = verdict{}
		return
	case spec.HealthCheck == nil:
		h.stopCheck()
		h.verdict = verdict{CheckVerdict: v1alpha1.CheckUnchecked}
		return
	case h.CheckVerdict == "", h.CheckVerdict == v1alpha1.CheckUnchecked && !keepsTraffic:
		h.CheckVerdict = v1alpha1.CheckPending
	}

	wanted := check{spec: spec.HealthCheck, port: next.CheckPort, proxyProtocol: ptr.Deref(spec.ProxyProtocol, false) && next.CheckPort == s.Target.Port()}
	// A failing backend that turns Ready has probably restarted, so check it at once and not a period later.
	returned := h.failing() && s.State != provider.BackendReady && next.State == provider.BackendReady
	if h.stop != nil && !returned && wanted.equal(h.check) {
		return
	}
	h.stopCheck()
	prober, err := wanted.prober(s.Target.Addr())
	if err != nil {
		p.logger.Error(err, "Cannot check a backend", "backend", next.Backend)
		h.verdict = verdict{v1alpha1.CheckFailing, err.Error()}
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	h.check, h.stop = wanted, stop
	p.checks.Go(func() { p.runCheck(ctx, s, prober) })
}

// runCheck keeps a server's verdict up to date until ctx ends.
func (p *pool) runCheck(ctx context.Context, s *server, prober *probe.Prober) {
	var results tally
	results.failureThreshold, results.successThreshold = prober.Thresholds()
	prober.Repeat(ctx, func(result v1alpha1.ProbeStatus) {
		p.mu.Lock()
		id, next := s.ServerID, results.next(s.health.verdict, result, s.connections > 0)
		// A check that was stopped while it waited for the lock has no say.
		changed := ctx.Err() == nil && next != s.health.verdict
		if changed {
			s.health.verdict = next
			p.cutIfFailing(s)
			p.followChange()
		}
		p.mu.Unlock()
		if changed {
			p.verdictChanged()
			// The binding controller and peer-balancer log verdicts at the default level.
			p.logger.V(2).Info("A check changed a verdict or its message", "backend", id.Backend, "port", id.Listener, "result", result.Result, "message", result.Message)
		}
	})
}

func (c check) equal(other check) bool {
	return c.port == other.port && c.proxyProtocol == other.proxyProtocol && reflect.DeepEqual(c.spec, other.spec)
}

func (c check) prober(address netip.Addr) (*probe.Prober, error) {
	target := probe.Target{Address: address, DefaultPort: c.port, AllowSendExpect: true}
	if port := probe.Port(c.spec); port != nil && port.Type == intstr.String {
		target.Ports = []v1alpha1.PeerPort{{Name: port.StrVal, Port: int32(c.port)}}
	}
	if c.proxyProtocol {
		local := proxyproto.Header{Version: 2, Command: proxyproto.LOCAL, TransportProtocol: proxyproto.UNSPEC}
		var err error
		if target.Preamble, err = local.Format(); err != nil {
			return nil, err
		}
	}
	return probe.New(c.spec, target)
}
