package proxy

import (
	"container/list"
	"context"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"

	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxStickyClients bounds a balancer's affinity table. The client seen longest ago is evicted first.
const maxStickyClients = 100_000

// pool has a balancer's servers, and decides which get connections and which lose them.
type pool struct {
	logger klog.Logger
	spec   atomic.Pointer[provider.Spec]
	checks sync.WaitGroup
	// verdictChanged is called without the lock.
	verdictChanged func()

	// mu guards what follows, and the servers.
	mu      sync.Mutex
	servers map[hostlb.ServerID]*server
	// inOrder has the servers in the order of the last update, which the next one mostly repeats. It is nil once one is removed.
	inOrder []*server
	// ready has, by listener port, the servers that are Ready and have a weight.
	ready map[uint16][]*server
	// sticky maps a client's address to a backend's name. It is nil without affinity.
	sticky *lru.Cache
	// waiting has, by listener port, the requests that wait for a server, oldest first.
	waiting map[uint16]*list.List
	// avoided has the servers that have lately refused a datagram.
	avoided []*server
}

// server is the engine's latest snapshot of a server, and the proxy's own state for it.
type server struct {
	hostlb.Server
	// dialAddress is a copy of Target that is never written again, so connections read it without the lock.
	dialAddress netip.AddrPort
	// weight is 0 if it gets no new connections.
	weight int
	// credit decides the next turn of the round robin.
	credit int
	health health
	totals totals

	connections int
	// lifetime is the context of the present connections, dialling or open. cancel ends it.
	lifetime context.Context
	cancel   context.CancelFunc
}

// update changes all the servers in one step, so that no connection sees a partial set.
// It reports whether a verdict changed.
func (p *pool) update(desired *hostlb.Balancer) (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.followChange()

	sameSpec := reflect.DeepEqual(p.spec.Swap(&desired.Spec), &desired.Spec)
	if desired.Spec.SessionAffinity != v1alpha1.SessionAffinityClientIP {
		p.sticky = nil
	} else if p.sticky == nil {
		p.sticky = lru.New(maxStickyClients)
	}

	before := p.inOrder
	p.inOrder, p.ready = make([]*server, len(desired.Servers)), map[uint16][]*server{}
	for i := range desired.Servers {
		next := &desired.Servers[i]
		if i < len(before) && sameSpec && before[i].Server == *next {
			p.inOrder[i] = before[i]
			continue
		}
		s := p.servers[next.ServerID]
		if s == nil {
			s = &server{Server: *next, dialAddress: next.Target}
			p.servers[next.ServerID] = s
		}
		if s.Weight != next.Weight {
			s.credit = 0
		}
		was := s.health.verdict
		p.updateHealthCheck(s, *next)
		changed = changed || s.health.verdict != was
		s.Server, s.weight = *next, next.EffectiveWeight()
		p.cutIfFailing(s)
		p.inOrder[i] = s
	}
	for _, listener := range desired.Spec.Listeners {
		ready := make([]*server, 0, len(desired.Backends))
		for _, s := range p.inOrder {
			if s.Listener == listener.Port && s.weight > 0 {
				ready = append(ready, s)
			}
		}
		p.ready[listener.Port] = ready
	}
	return changed
}

// sweep does for one balancer what hostlb.Driver.Sweep describes.
func (p *pool) sweep(drains []hostlb.Drain) (drained []hostlb.Server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, drain := range drains {
		if s := p.servers[drain.ServerID]; s.connections == 0 {
			drained = append(drained, drain.Server)
			if drain.State == hostlb.Unlisted {
				delete(p.servers, drain.ServerID)
				p.inOrder = nil
			}
		} else if drain.Overdue {
			s.cut()
		}
	}
	return drained
}

// cut ends the server's present connections.
func (s *server) cut() {
	if s.cancel != nil {
		s.cancel()
		s.lifetime, s.cancel = nil, nil
	}
}

// followChange acts on a change of servers or verdicts. The caller must have locked p.mu.
func (p *pool) followChange() {
	for port := range p.waiting {
		p.serveWaiting(port, nil)
	}
	if spec := p.spec.Load(); len(spec.Listeners) > 0 && spec.Listeners[0].Protocol == v1alpha1.ProtocolUDP {
		p.moveFlows()
	}
}

func (p *pool) close() {
	p.mu.Lock()
	p.ready = nil
	p.followChange()
	for _, s := range p.servers {
		s.health.stopCheck()
		s.cut()
	}
	p.mu.Unlock()
	p.checks.Wait()
}
