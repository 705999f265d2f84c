package plan

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestTheShortcutNeverRulesOutAMemberThatAPlanKeeps(t *testing.T) {
	policies := []v1alpha1.LivenessLossPolicy{v1alpha1.LivenessLossKeepBackends, v1alpha1.LivenessLossKeepBackends, v1alpha1.LivenessLossTrustHealthCheck}
	kept, ruledOut := 0, 0
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		var history History
		var liveness [3]membership.Liveness
		for second := 0; second < 300; second += random.IntN(10) {
			signal := membership.Signal(min(random.IntN(4), int(membership.Lost)))
			liveness[random.IntN(len(liveness))] = membership.Liveness{Signal: signal, Since: at(second), Window: 10 * time.Second, Keepable: signal == membership.Lost}
			var members []*membership.Member
			for i, l := range liveness {
				members = append(members, &membership.Member{Backend: provider.Backend{Name: fmt.Sprint(i)}, Liveness: l})
			}
			s := membership.NewSnapshot(members)
			p := Make(s, v1alpha1.LivenessLossKeepBackends, history, at(second))
			for i, m := range s.Members {
				switch ready, may := p.Backends[i].State == provider.BackendReady, history.MayKeepNext(m, s.Heard); {
				case ready && !may:
					t.Fatalf("seed %d, second %d: %+v is kept after %+v, but was ruled out", seed, second, m, history)
				case ready:
					kept++
				case !may:
					ruledOut++
				}
			}
			// Otherwise the binding's worker has yet to see the change.
			if random.IntN(3) > 0 {
				history = Make(s, policies[random.IntN(len(policies))], history, at(second)).History
			}
		}
	}
	if kept == 0 || ruledOut == 0 {
		t.Errorf("%d members were kept and %d ruled out, so the histories test nothing", kept, ruledOut)
	}
}
