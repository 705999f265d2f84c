package proxy

import (
	"context"
	"net/netip"
	"reflect"

	"github.com/pires/go-proxyproto"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// health is the state of one server's check.
type health struct {
	// verdict is empty until the first check has ended. A server with no check passes.
	verdict v1alpha1.ProbeResult
	check   check
	stop    context.CancelFunc
}

// check is all that a running check depends on, besides the server's address.
type check struct {
	spec          *v1alpha1.Probe
	port          uint16
	proxyProtocol bool
}

func (h *health) failing() bool { return h.verdict != "" && h.verdict != v1alpha1.ProbeSuccess }

// reset stops the check and forgets its verdict.
func (h *health) reset() {
	if h.stop != nil {
		h.stop()
	}
	*h = health{}
}

func (s *server) cutIfFailing() {
	if s.health.failing() && s.state != provider.BackendDraining {
		s.cut()
	}
}

// updateHealthCheck brings the check in line with the spec, for a server that is
// about to enter a state. The caller holds p.mu.
func (p *pool) updateHealthCheck(s *server, next provider.BackendState, port uint16) {
	spec := p.spec.Load()
	if spec.HealthCheck == nil {
		s.health.reset()
		s.health.verdict = v1alpha1.ProbeSuccess
		return
	}
	wanted := check{spec: spec.HealthCheck, port: port, proxyProtocol: ptr.Deref(spec.ProxyProtocol, false) && port == s.target.Port()}
	// A backend that is back from a restart should not wait out a period.
	returned := s.health.failing() && s.state != provider.BackendReady && next == provider.BackendReady
	if s.health.stop != nil && !returned && wanted.equal(s.health.check) {
		return
	}

	verdict := s.health.verdict
	if verdict == "" && s.connections > 0 && s.state == stateUnlisted {
		// It is listed again, and one failed check must not cut what it still holds.
		verdict = v1alpha1.ProbeSuccess
	}
	s.health.reset()
	prober, err := wanted.prober(s.target.Addr())
	if err != nil {
		p.logger.Error(err, "Cannot check a backend", "backend", s.backend)
		s.health.verdict = v1alpha1.ProbeFailure
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	s.health = health{verdict: verdict, check: wanted, stop: stop}
	p.checks.Go(func() {
		prober.Run(ctx, verdict, func(status v1alpha1.ProbeStatus) {
			p.logger.Info("Health check changed", "backend", s.backend, "port", s.listener, "result", status.Result, "message", status.Message)
			p.mu.Lock()
			defer p.mu.Unlock()
			if ctx.Err() == nil {
				s.health.verdict = status.Result
				s.cutIfFailing()
			}
		})
	})
}

func (c check) equal(other check) bool {
	return c.port == other.port && c.proxyProtocol == other.proxyProtocol && reflect.DeepEqual(c.spec, other.spec)
}

func (c check) prober(address netip.Addr) (*probe.Prober, error) {
	target := probe.Target{Address: address, DefaultPort: c.port}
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

// checkHealthCheck refuses a check that could run against no backend at all.
func checkHealthCheck(spec *v1alpha1.Probe) error {
	if spec == nil {
		return nil
	}
	if _, err := (check{spec: spec, port: 1}).prober(netip.IPv6Loopback()); err != nil {
		return provider.Unsupported("spec.healthCheck: %v", err)
	}
	return nil
}
