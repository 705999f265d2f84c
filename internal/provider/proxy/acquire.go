package proxy

// This file gives each client a server, or has it wait in line for one.

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// firstCheckWait is how long a client waits for a server to pass its first check, so that
// a restart or a new set of backends costs it a short wait, and not an error or a standby.
const firstCheckWait = 2 * time.Second

var (
	errNoBackend = errors.New("no backend is ready")
	errNoRoom    = fmt.Errorf("maxConnectionsPerBackend left no room for a client within %s", provider.QueueTimeout)
)

// request is one client's search for a server.
type request struct {
	port   uint16
	source netip.Addr
	tried  []*server

	// server is the result, or nil. The client's connection must end when lifetime does.
	server   *server
	lifetime context.Context

	// waitingSince is when the client first had to wait. Retries with other servers do not reset it.
	waitingSince time.Time
	// ignoresPending is set once the client waits for no more first checks.
	ignoresPending bool
	// settled is closed when someone else has taken the request out of the line.
	settled chan struct{}
}

func newRequest(port uint16, client netip.AddrPort) *request {
	return &request{port: port, source: sourceOf(client)}
}

// sourceOf returns a client's address as source ranges and affinity see it.
func sourceOf(client netip.AddrPort) netip.Addr { return client.Addr().Unmap().WithZone("") }

func admitsSource(spec *provider.Spec, source netip.Addr) bool {
	return len(spec.SourceRanges) == 0 || slices.ContainsFunc(spec.SourceRanges, func(r netip.Prefix) bool { return r.Contains(source) })
}

// acquire sets r.server, and counts a connection against it until release.
func (p *pool) acquire(r *request) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !p.settle(r) && !p.wait(r):
		return errNoRoom
	case r.server == nil:
		return errNoBackend
	}
	return nil
}

// settle gives the request a server, or finds that there is none. It returns
// false if the client should wait instead. The caller must have locked p.mu.
func (p *pool) settle(r *request) bool {
	awaits := func(match func(*server) bool) bool {
		return !r.ignoresPending && slices.ContainsFunc(p.ready[r.port], func(s *server) bool { return s.health.pending() && match(s) })
	}
	eligible := p.eligibility(r.port)
	if eligible.usesStandbys && awaits(func(s *server) bool { return !s.Standby }) {
		eligible.usesStandbys = false
	}
	s, full := p.pick(r, eligible)
	if r.server = s; s == nil {
		return !full && !awaits(func(*server) bool { return true })
	}
	s.connections++
	if s.lifetime == nil {
		s.lifetime, s.cancel = context.WithCancel(context.Background())
	}
	r.lifetime = s.lifetime
	return true
}

// wait keeps a request in line, and reports whether it was settled in time.
// The caller must have locked p.mu, which is free during the wait.
func (p *pool) wait(r *request) bool {
	if r.waitingSince.IsZero() {
		r.waitingSince = time.Now()
	}
	if p.waiting == nil {
		p.waiting = map[uint16]*list.List{}
	}
	if p.waiting[r.port] == nil {
		p.waiting[r.port] = list.New()
	}
	r.settled = make(chan struct{})
	defer p.waiting[r.port].Remove(p.waiting[r.port].PushBack(r))

	for _, patience := range []time.Duration{firstCheckWait, provider.QueueTimeout} {
		p.mu.Unlock()
		select {
		case <-r.settled:
		case <-time.After(time.Until(r.waitingSince.Add(patience))):
		}
		p.mu.Lock()
		select {
		case <-r.settled:
			return true
		default:
		}
		if r.ignoresPending = true; p.settle(r) {
			return true
		}
	}
	return false
}

// serveWaiting settles the requests in a port's line that can be, oldest first. If only
// one server has gained room, it stops once that is full. The caller must have locked p.mu.
func (p *pool) serveWaiting(port uint16, freed *server) {
	line := p.waiting[port]
	if line == nil {
		return
	}
	for next := line.Front(); next != nil && (freed == nil || !p.isFull(freed)); {
		place, r := next, next.Value.(*request)
		if next = next.Next(); p.settle(r) {
			line.Remove(place)
			close(r.settled)
		}
	}
}

func (p *pool) release(s *server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.connections--; s.weight > 0 {
		p.serveWaiting(s.Listener, s)
	}
}
