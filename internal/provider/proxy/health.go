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
	if s.health.failing() && s.CutsOnFailedCheck() {
		s.cut()
	}
}

// updateHealthCheck starts, replaces or stops the check of a server that is about to become
// next. A replaced check keeps its verdict. The caller must have locked p.mu.
func (p *pool) updateHealthCheck(s *server, next hostlb.Server) {
	if next.State == hostlb.Unlisted {
		s.health.reset()
		return
	}
	spec, port := p.spec.Load(), next.CheckPort
	if spec.HealthCheck == nil {
		s.health.reset()
		s.health.verdict = v1alpha1.ProbeSuccess
		return
	}
	wanted := check{spec: spec.HealthCheck, port: port, proxyProtocol: ptr.Deref(spec.ProxyProtocol, false) && port == s.Target.Port()}
	// A failing backend that turns Ready has probably restarted, so check it at once and not a period later.
	returned := s.health.failing() && s.State != provider.BackendReady && next.State == provider.BackendReady
	if s.health.stop != nil && !returned && wanted.equal(s.health.check) {
		return
	}

	verdict := s.health.verdict
	if verdict == "" && s.connections > 0 && s.State == hostlb.Unlisted {
		// It is listed again, and one failed check must not cut its open connections.
		verdict = v1alpha1.ProbeSuccess
	}
	s.health.reset()
	prober, err := wanted.prober(s.Target.Addr())
	if err != nil {
		p.logger.Error(err, "Cannot check a backend", "backend", next.Backend)
		s.health.verdict = v1alpha1.ProbeFailure
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	s.health = health{verdict: verdict, check: wanted, stop: stop}
	p.checks.Go(func() {
		prober.Run(ctx, verdict, func(status v1alpha1.ProbeStatus) {
			p.logger.Info("Health check changed", "backend", next.Backend, "port", next.Listener, "result", status.Result, "message", status.Message)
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
