package hostlb

import (
	"fmt"
	"math/rand/v2"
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
		for second := range int64(100) {
			request := healthy("lb", unlist)
			if random.IntN(10) > 0 {
				another := request.Spec.Listeners[0]
				another.Port++
				request.Spec.Listeners = append(request.Spec.Listeners, another)
			}
			for n := range 5 {
				backend := readyBackend(fmt.Sprint("b", n), fmt.Sprint("192.0.2.", 1+random.IntN(20)/19))
				if backend.State = states[random.IntN(len(states))]; random.IntN(20) > 0 {
					request.Backends = append(request.Backends, backend)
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
