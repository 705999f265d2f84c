package proxy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAnUpdatedPoolEqualsANewOne(t *testing.T) {
	host, err := hostlb.NewHost("", nil)
	if err != nil {
		t.Fatal(err)
	}
	describe := func(p *pool) (lines []string) {
		for id, s := range p.servers {
			lines = append(lines, fmt.Sprint(s.Server, s.weight, s.health.verdict, slices.Index(p.ready[id.Listener], s), len(p.ready[id.Listener])))
		}
		slices.Sort(lines)
		return lines
	}
	states := []provider.BackendState{provider.BackendReady, provider.BackendReady, provider.BackendReady, provider.BackendDraining}
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		updated, desired := &pool{servers: map[hostlb.ServerID]*server{}}, &hostlb.Balancer{}
		for second := range int64(100) {
			var request provider.Request
			for port := range uint16(2 - random.IntN(10)/9) {
				request.Spec.Listeners = append(request.Spec.Listeners, provider.Listener{Port: 80 + port, Protocol: v1alpha1.ProtocolTCP})
			}
			for n := range 5 {
				if random.IntN(10) > 0 {
					request.Backends = append(request.Backends, provider.Backend{
						Name: fmt.Sprint("b", n), State: states[random.IntN(len(states))], Weight: min(random.Int32N(8), 1), Addresses: []netip.Addr{netip.IPv6Loopback()},
					})
				}
			}
			desired = new(host.Next(desired, &request, time.Unix(second+1, 0)))
			fresh := &pool{servers: map[hostlb.ServerID]*server{}}
			fresh.update(desired)
			if updated.update(desired); !slices.Equal(describe(updated), describe(fresh)) {
				t.Fatalf("seed %d, second %d:\n got %q\nwant %q", seed, second, describe(updated), describe(fresh))
			}
			if random.IntN(3) == 0 {
				desired.Servers = slices.DeleteFunc(desired.Servers, func(s hostlb.Server) bool {
					return s.State == hostlb.Unlisted && len(updated.sweep([]hostlb.Drain{{Server: s}})) > 0
				})
			}
		}
	}
}
