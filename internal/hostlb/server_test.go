package hostlb

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestRememberedPositionsChangeNoResult(t *testing.T) {
	host, err := NewHost("", nil)
	if err != nil {
		t.Fatal(err)
	}
	states := []provider.BackendState{provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var old Balancer
		var backends [5]provider.Backend
		for second := range int64(100) {
			request := healthy("lb", unlist)
			if random.IntN(10) > 0 {
				another := request.Spec.Listeners[0]
				another.Port++
				request.Spec.Listeners = append(request.Spec.Listeners, another)
			}
			if random.IntN(10) == 0 {
				checkedOn(9000)(&request)
			}
			for n := range backends {
				// Otherwise it shares its slices with the last request's, as the controller's backends do.
				if second == 0 || random.IntN(5) == 0 {
					backends[n] = readyBackend(fmt.Sprint("b", n), []string{"192.0.2.1", "192.0.2.1", "192.0.2.2", "0.0.0.0"}[random.IntN(4)])
				}
				if random.IntN(5) == 0 {
					backends[n].State, backends[n].Weight = states[random.IntN(len(states))], random.Int32N(2)
				}
				if random.IntN(20) > 0 {
					request.Backends = append(request.Backends, backends[n])
				}
			}
			forgetful, now := old, time.Unix(second+1, 0)
			forgetful.positions = nil
			want := host.Next(&forgetful, &request, now).Servers
			if old = host.Next(&old, &request, now); !slices.Equal(old.Servers, want) {
				t.Fatalf("seed %d, second %d:\n got %+v\nwant %+v", seed, second, old.Servers, want)
			}

			// Between requests, drains end and drivers sort. The first release also left an Unlisted copy of a server.
			switch random.IntN(10) {
			case 0, 1:
				old.Servers = slices.DeleteFunc(old.Servers, func(s Server) bool { return s.State == Unlisted })
			case 2:
				slices.Reverse(old.Servers)
			case 3:
				if len(old.Servers) > 0 {
					i := random.IntN(len(old.Servers))
					old.Servers = slices.Insert(old.Servers, i, Server{ServerID: old.Servers[i].ServerID, State: Unlisted, DrainingSince: now})
				}
			}
		}
	}
}

func TestAnUntouchedBackendIsSkippedOnceItsAddressIsTheMachines(t *testing.T) {
	host, err := NewHost("0.0.0.0", nil)
	if err != nil {
		t.Fatal(err)
	}
	var local []netip.Addr
	host.local = func() []netip.Addr { return local }
	request := healthy("lb", onPort(8080), unlist)
	request.Backends = []provider.Backend{readyBackend("a", "192.0.2.1")}
	before := host.Next(nil, &request, time.Unix(1, 0))
	local = request.Backends[0].Addresses
	if after := host.Next(&before, &request, time.Unix(2, 0)); len(before.Skipped) != 0 || len(after.Skipped) != 1 {
		t.Errorf("skipped %v at first, and then %v", before.Skipped, after.Skipped)
	}
}
