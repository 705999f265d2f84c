package proxy

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxStickyClients bounds a balancer's affinity table. The client seen longest ago goes first.
const maxStickyClients = 100_000

// pool holds a balancer's servers, and decides which get connections and which lose them.
type pool struct {
	logger klog.Logger
	spec   atomic.Pointer[provider.Spec]
	checks sync.WaitGroup

	// mu guards what follows, and every field of the servers.
	mu sync.Mutex
	// servers includes those no longer listed, while they have connections.
	servers map[serverKey]*server
	// ready holds, by listener port, the servers that are Ready and have a weight.
	ready map[uint16][]*server
	// sticky maps a client's address to a backend's name. It is nil without affinity.
	sticky *lru.Cache
}

// serverKey includes the target, so a backend that moves drains at its old address.
type serverKey struct {
	listener uint16
	backend  string
	target   netip.AddrPort
}

// stateUnlisted is the state of a server that the last request did not have.
const stateUnlisted provider.BackendState = ""

// server is a backend as one listener sees it.
type server struct {
	serverKey
	state  provider.BackendState
	weight int
	// credit is the server's standing in the round robin.
	credit int
	health health

	connections int
	// lifetime is that of the present connections, dialling or open. cancel ends it.
	lifetime context.Context
	cancel   context.CancelFunc

	// drainStart is zero while the server is Ready.
	drainStart time.Time
	drainTimer *time.Timer
}

func newPool(logger klog.Logger) *pool {
	return &pool{logger: logger, servers: map[serverKey]*server{}}
}

// update replaces the servers in one step, so no connection sees a partial set.
func (p *pool) update(host hostlb.Host, desired provider.Balancer) []v1alpha1.SkippedBackend {
	p.mu.Lock()
	defer p.mu.Unlock()

	spec := &desired.Spec
	p.spec.Store(spec)
	if spec.SessionAffinity != v1alpha1.SessionAffinityClientIP {
		p.sticky = nil
	} else if p.sticky == nil {
		p.sticky = lru.New(maxStickyClients)
	}

	var skipped []v1alpha1.SkippedBackend
	previous := p.servers
	p.servers, p.ready = make(map[serverKey]*server, len(previous)), map[uint16][]*server{}
	for i := range desired.Backends {
		backend := &desired.Backends[i]
		routes, skip := host.Routes(spec, backend)
		if skip != nil {
			skipped = append(skipped, *skip)
		}
		for j, route := range routes {
			key := serverKey{listener: spec.Listeners[j].Port, backend: backend.Name, target: route.Target}
			s, known := previous[key]
			if !known {
				s = &server{serverKey: key}
			}
			p.servers[key] = s
			p.updateHealthCheck(s, backend.State, route.CheckPort)
			p.setState(s, backend.State)
			if s.weight != int(backend.Weight) {
				s.weight, s.credit = int(backend.Weight), 0
			}
			if s.state == provider.BackendReady && s.weight > 0 {
				p.ready[key.listener] = append(p.ready[key.listener], s)
			}
		}
	}
	for key, s := range previous {
		if p.servers[key] != nil {
			continue
		}
		s.health.reset()
		p.setState(s, stateUnlisted)
		if s.connections > 0 {
			p.servers[key] = s
		}
	}
	return skipped
}

// setState starts, moves or ends the server's drain. Its start is kept, so that
// neither a repeated request nor another change of state prolongs it.
func (p *pool) setState(s *server, state provider.BackendState) {
	s.state = state
	s.cutIfFailing()
	s.stopDrainTimer()
	if state == provider.BackendReady {
		s.drainStart = time.Time{}
		return
	}
	if s.drainStart.IsZero() {
		s.drainStart = time.Now()
	}
	if s.connections == 0 {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(p.spec.Load().DrainTimeout()-time.Since(s.drainStart), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		// The timer may have fired just before it was stopped.
		if s.drainTimer == timer {
			s.cut()
		}
	})
	s.drainTimer = timer
}

func (s *server) stopDrainTimer() {
	if s.drainTimer != nil {
		s.drainTimer.Stop()
		s.drainTimer = nil
	}
}

// cut ends the server's present connections.
func (s *server) cut() {
	if s.cancel != nil {
		s.cancel()
		s.lifetime, s.cancel = nil, nil
	}
}

// acquire picks a server, or nil, and counts a connection against it until
// release. The connection must end when the context does.
func (p *pool) acquire(port uint16, client netip.Addr, tried []*server) (context.Context, *server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.pick(port, client, tried)
	if s == nil {
		return nil, nil
	}
	s.connections++
	if s.lifetime == nil {
		s.lifetime, s.cancel = context.WithCancel(context.Background())
	}
	return s.lifetime, s
}

func (p *pool) release(s *server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.connections--; s.connections > 0 {
		return
	}
	s.stopDrainTimer()
	if s.state == stateUnlisted {
		delete(p.servers, s.serverKey)
	}
}

func (p *pool) connected() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var names []string
	for _, s := range p.servers {
		if s.connections > 0 {
			names = append(names, s.backend)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p *pool) close() {
	p.mu.Lock()
	p.ready = nil
	for _, s := range p.servers {
		s.health.reset()
		s.stopDrainTimer()
		s.cut()
	}
	p.mu.Unlock()
	p.checks.Wait()
}
