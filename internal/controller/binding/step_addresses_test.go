package binding

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestWhatFollowsAnAllocation(t *testing.T) {
	exhausted := &provider.RefusedError{Reason: v1alpha1.ReasonPoolExhausted}
	for name, test := range map[string]struct {
		before func(*fixture)
		err    error
		want   string
	}{
		"a new binding gets addresses": {(*fixture).recreate, nil,
			"check 80; allocate; plan; ownership; ensure 80 ab resync; status Accepted Programmed Ready; wake 1m30s"},
		"it waits for the hosts": {(*fixture).recreate, pool.ErrAwaited,
			"check 80; allocate; status Accepted !Programmed:Pending !Ready:Pending; wake 1s"},
		"it finds none left": {(*fixture).recreate, exhausted,
			"check 80; allocate; absent; status !Accepted:PoolExhausted Stalled:PoolExhausted !Programmed:PoolExhausted !Ready:PoolExhausted; wake 500ms"},
		"an edit waits for the hosts": {func(f *fixture) { f.setPort(81); f.ready = "a" }, pool.ErrAwaited,
			"check 81; allocate; plan*; ensure* 80 a; status Accepted !Programmed:Pending !Ready:Pending; wake 1s"},
		"a first pool has none left for it": {func(f *fixture) { f.recheck, f.ready = true, "a" }, exhausted,
			"check 80; allocate; plan*; ensure* 80 a; status !Accepted:PoolExhausted Programmed Ready Degraded:PoolExhausted Stalled:PoolExhausted; wake 500ms"},
		"a new leader waits for the hosts": {(*fixture).newLeader, pool.ErrAwaited,
			"check 80; allocate; wake 1s"},
		"and none answers": {(*fixture).newLeader, pool.ErrBlind,
			"check 80; allocate; status Accepted !Programmed:ProviderError !Ready:ProviderError; wake 500ms"},
		"another balancer has its address": {(*fixture).newLeader, &lostAddressError{provider.Conflict("taken")},
			"check 80; allocate; status Accepted !Programmed:Conflict !Ready:Conflict; wake 500ms"},
	} {
		f := healthyFixture()
		f.env.hasPool, f.env.poolEntries = true, []string{"192.0.2.100"}
		test.before(f)
		f.fail(allocate, test.err)
		if got := f.sync(); got != test.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, test.want)
		}
	}
}

func TestANewLeaderTellsTheAppliedAddressesFromThoseOfARefusedEdit(t *testing.T) {
	const a, b = "192.0.2.100", "192.0.2.101"
	for name, test := range map[string]struct {
		named, recorded []string
		ingress, want   string
	}{
		"the pool chose":          {nil, []string{a, b}, a, "[" + a + "]"},
		"it named the second":     {[]string{b}, []string{a, b}, b, "[" + b + "]"},
		"it is on the host's own": {nil, []string{a}, "192.0.2.21", "[]"},
		"it names one of no pool": {[]string{a}, nil, a, "[]"},
		"its hosts have all left": {nil, []string{a, b}, "", "[" + a + "]"},
	} {
		status := v1alpha1.LBBindingStatus{AppliedSpec: &v1alpha1.LBBindingSpec{Addresses: test.named}, Addresses: test.recorded}
		if test.ingress != "" {
			status.Ingress = []v1alpha1.Ingress{{IP: test.ingress}}
		}
		if got := fmt.Sprint(appliedFloating(&status)); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestABindingIsReadyOnlyWhileAHostHoldsAnAddress(t *testing.T) {
	stranger := pool.Problem{Reason: v1alpha1.ReasonAddressInUse, Message: "A stranger."}
	pending := pool.Reach{Problem: pool.Problem{Reason: v1alpha1.ReasonPending, Message: "Waiting."}, Pending: true}
	for name, test := range map[string]struct {
		reach           pool.Reach
		wasReady        bool
		ready, degraded string
		held            bool
	}{
		"all are held":             {pool.Reach{}, true, "Ready", "", false},
		"none is":                  {pool.Reach{Problem: stranger, None: true}, true, "AddressInUse", "", false},
		"one is not":               {pool.Reach{Problem: stranger}, true, "Ready", "AddressInUse", false},
		"a new binding's is new":   {pending, false, "Pending", "", false},
		"a Ready binding's is new": {pending, true, "Pending", "", true},
	} {
		f := healthyFixture()
		o, old := f.state.outcome(&input{binding: f.binding}), &f.binding.Status
		if o.reach = test.reach; !test.wasReady {
			old = &v1alpha1.LBBindingStatus{}
		}
		status := o.status(old, metav1.NewTime(f.now))
		ready, degraded := conditionOf(&status, v1alpha1.ConditionReady).Reason, conditionOf(&status, v1alpha1.ConditionDegraded).Reason
		if held := o.awaitsHolder(old, &status); ready != test.ready || degraded != test.degraded || held != test.held {
			t.Errorf("%s: Ready is %q, Degraded is %q, and the write is held back: %t", name, ready, degraded, held)
		}
	}
}
