package haproxy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// ringSize is how many server numbers HAProxy's consistent hash tells apart.
const ringSize = 1<<20 - 1

// plan returns what a balancer becomes after a request. old is nil for a new one.
func plan(host hostlb.Host, old *balancer, request *provider.Request, now time.Time) (*balancer, error) {
	r := record{Ref: request.Ref, Spec: request.Spec, Addresses: host.Addresses(request.Spec)}
	var before []server
	backends := request.Backends
	if old != nil {
		before = old.Servers
		if request.PreserveBackends {
			backends = old.Backends
		}
	}
	r.Backends = backends

	var wanted []server
	for i := range backends {
		backend := &backends[i]
		routes, skipped := routesOf(host, &r.Spec, backend)
		if skipped != nil {
			r.Skipped = append(r.Skipped, *skipped)
			continue
		}
		for j, to := range routes {
			wanted = append(wanted, server{
				route:  route{Listener: r.Spec.Listeners[j].Port, Backend: backend.Name, Target: to.Target, CheckPort: to.CheckPort},
				State:  backend.State,
				Weight: backend.Weight,
			})
		}
	}
	r.Servers = merge(before, wanted, now)
	return newBalancer(r)
}

func routesOf(host hostlb.Host, spec *provider.Spec, backend *provider.Backend) ([]hostlb.Route, *v1alpha1.SkippedBackend) {
	skip := func(reason, format string, args ...any) ([]hostlb.Route, *v1alpha1.SkippedBackend) {
		return nil, &v1alpha1.SkippedBackend{Name: backend.Name, Reason: reason, Message: fmt.Sprintf(format, args...)}
	}
	if len(backend.Name) > maxNameLength || !printable(backend.Name) || backend.Weight < 0 || backend.Weight > maxWeight {
		return skip(v1alpha1.ReasonUnsupported, "HAProxy takes names of up to %d printable characters, and weights up to %d", maxNameLength, maxWeight)
	}
	routes, skipped := host.Routes(spec, backend)
	for _, to := range routes {
		// A zone is free text, and to HAProxy the unspecified address means wherever the client was going.
		if address := to.Target.Addr(); !address.IsValid() || address.Zone() != "" || address.IsUnspecified() {
			return skip(v1alpha1.ReasonUnusableAddress, "HAProxy cannot send to %q", address)
		}
	}
	return routes, skipped
}

// merge returns the wanted servers, and those of before that still have to drain.
// Servers keep their numbers, and a drain keeps the time at which it began.
func merge(before, wanted []server, now time.Time) []server {
	type slot struct {
		listener uint16
		number   int
	}
	servers := make(map[route]server, len(wanted))
	taken := map[slot]bool{}
	for _, s := range before {
		if s.State == provider.BackendReady {
			s.DrainingSince = now
		}
		s.State = unlisted
		servers[s.route] = s
		taken[slot{s.Listener, s.Number}] = true
	}
	for _, s := range wanted {
		if old, ok := servers[s.route]; ok {
			s.Number, s.DrainingSince = old.Number, old.DrainingSince
		} else {
			s.Number = int(hash(s.name())%ringSize) + 1
			for taken[slot{s.Listener, s.Number}] {
				s.Number = s.Number%ringSize + 1
			}
			taken[slot{s.Listener, s.Number}] = true
		}
		if s.State == provider.BackendReady {
			s.DrainingSince = time.Time{}
		}
		servers[s.route] = s
	}

	merged := make([]server, 0, len(servers))
	for _, s := range servers {
		// The end of its drain is also what removes a server from HAProxy.
		if s.State == unlisted && s.DrainingSince.IsZero() {
			s.DrainingSince = now
		}
		merged = append(merged, s)
	}
	slices.SortFunc(merged, func(a, b server) int {
		return cmp.Or(cmp.Compare(a.Listener, b.Listener), cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Number, b.Number))
	})
	return merged
}
