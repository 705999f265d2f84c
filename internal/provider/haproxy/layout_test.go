package haproxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAnUpdatedLayoutEqualsOneMadeAfresh(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var got layout
		all := balancers{}
		for round := range 100 {
			// Two changes at once can replace one balancer with another.
			for range random.IntN(3) {
				id := fmt.Sprint("id", random.IntN(4))
				all[id] = mustBuild(t, nil, healthy(func(r *provider.Request) {
					r.ID, r.Backends[0].Weight = id, random.Int32N(3)
					if random.IntN(5) == 0 {
						r.Spec.Listeners[0].Port++
					}
				}), epoch)
				switch random.IntN(6) {
				case 0:
					delete(all, id)
				case 1:
					all[id].Parked = errors.New("the port is taken")
				}
			}
			got.update(all)
			if want := layoutOf(all); got.fingerprint != want.fingerprint || !slices.Equal(got.sorted, want.sorted) {
				t.Fatalf("seed %d, round %d: got %v, want %v", seed, round, got, want)
			}
		}
	}
}
