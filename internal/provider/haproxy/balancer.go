package haproxy

import (
	"encoding/json"
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// unlisted is the state of a server whose backend, address or listener has gone.
// It stays only until its connections have ended.
const unlisted provider.BackendState = "Unlisted"

// record is what the state file holds of a balancer.
type record struct {
	provider.Ref `json:",inline"`
	Spec         provider.Spec `json:"spec"`
	// Addresses is where it listens, with the provider's default filled in.
	Addresses []netip.Addr `json:"addresses"`
	// Backends is as requested, for a later request that preserves them under another spec.
	Backends []provider.Backend        `json:"backends,omitempty"`
	Servers  []server                  `json:"servers,omitempty"`
	Skipped  []v1alpha1.SkippedBackend `json:"skipped,omitempty"`
}

// server is one backend behind one listener.
type server struct {
	route
	// Number places the server on the hash ring. HAProxy would number servers by
	// position, and so move clients at each reload and disagree with other hosts.
	Number int                   `json:"number"`
	State  provider.BackendState `json:"state"`
	Weight int32                 `json:"weight"`
	// DrainingSince is set from when the server stops being Ready until its connections have ended.
	DrainingSince time.Time `json:"drainingSince,omitzero"`
}

// route is a server's identity. A backend that moves is a new server, and the old one drains.
type route struct {
	Listener  uint16         `json:"listener"`
	Backend   string         `json:"backend"`
	Target    netip.AddrPort `json:"target"`
	CheckPort uint16         `json:"checkPort"`
}

func (r route) name() string {
	return fmt.Sprintf("%s:%08x", escapeName(r.Backend), hash(fmt.Sprint(r.Target, r.CheckPort)))
}

func hash(text string) uint32 {
	h := fnv.New32a()
	h.Write([]byte(text))
	return h.Sum32()
}

// effectiveWeight is 0 for a server that gets no new connections. HAProxy's
// maintenance state would not do: under a health check it cuts the open ones.
func (s *server) effectiveWeight() int32 {
	if s.State != provider.BackendReady {
		return 0
	}
	return s.Weight
}

// checked reports whether a health check, if there is one, may cut the server's connections.
func (s *server) checked() bool {
	return s.State == provider.BackendReady || s.State == provider.BackendNotReady
}

// balancer is a record and all that follows from it. It never changes once built,
// so a change costs only the rendering of one balancer.
type balancer struct {
	record
	check healthCheck
	// encoded is the record as JSON.
	encoded json.RawMessage
	// sections is its part of the configuration. frame is the same without what can change at run time.
	sections, frame string
	// deadline is the end of its earliest drain, or zero.
	deadline time.Time
	// parked, if set, says why it is left out of the configuration for now.
	parked error
}

func newBalancer(r record) (*balancer, error) {
	b := &balancer{record: r}
	var err error
	if b.check, err = newHealthCheck(r.Spec.HealthCheck); err != nil {
		return nil, err
	}
	if b.encoded, err = json.Marshal(r); err != nil {
		return nil, err
	}
	if b.sections, b.frame, err = b.render(); err != nil {
		return nil, err
	}
	for _, s := range r.Servers {
		end := s.DrainingSince.Add(r.Spec.DrainTimeout())
		if !s.DrainingSince.IsZero() && (b.deadline.IsZero() || end.Before(b.deadline)) {
			b.deadline = end
		}
	}
	return b, nil
}

func (b *balancer) withParked(reason error) *balancer {
	parked := *b
	parked.parked = reason
	return &parked
}

// proxyName names the HAProxy section of one listener.
func (b *balancer) proxyName(listener uint16) string {
	return fmt.Sprintf("%s:%d", escapeName(b.ID), listener)
}

func (b *balancer) key(s *server) serverKey {
	return serverKey{proxy: b.proxyName(s.Listener), name: s.name()}
}

func (b *balancer) sockets() []netip.AddrPort {
	var sockets []netip.AddrPort
	for _, listener := range b.Spec.Listeners {
		for _, address := range b.Addresses {
			sockets = append(sockets, netip.AddrPortFrom(address, listener.Port))
		}
	}
	return sockets
}

func (b *balancer) status() provider.Status {
	status := provider.Status{Ingress: hostlb.Ingress(b.Addresses), Skipped: slices.Clone(b.Skipped)}
	if b.parked != nil {
		status.Degraded = "HAProxy cannot listen: " + b.parked.Error()
	}
	return status
}

// balancers maps IDs to balancers. Once published, a map is replaced and never changed.
type balancers map[string]*balancer

func (all balancers) sorted() []*balancer {
	return slices.SortedFunc(maps.Values(all), func(a, b *balancer) int { return strings.Compare(a.ID, b.ID) })
}

// set stores a balancer, or removes it if b is nil.
func (all balancers) set(id string, b *balancer) {
	if b == nil {
		delete(all, id)
	} else {
		all[id] = b
	}
}
