package lbprovider

import (
	"fmt"
	"math"
	"math/big"
	"net/netip"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var floating = netip.MustParseAddr("192.0.2.100")

// withPool is realProvider with ten addresses, of which a holds one.
func withPool(t *testing.T) *snapshot {
	s := realProvider(t)
	s.object.Spec.Addresses = []string{"192.0.2.100-192.0.2.109"}
	for _, host := range s.hosts {
		host.Spec.Ports = []v1alpha1.PeerPort{{Name: controlPort, Port: 7000}}
	}
	s.pool = &poolState{
		complete: true, usage: map[v1alpha1.IPFamily]pool.Usage{v1alpha1.IPFamilyIPv4: {Total: big.NewInt(10), Free: big.NewInt(9)}},
		Result: pool.Result{InUse: []netip.Addr{floating}, Holdings: pool.Holdings{
			Announced: true, Addresses: map[netip.Addr]pool.Holding{floating: {Holders: []string{"a"}}},
		}},
	}
	settle(t, s)
	return s
}

func TestStatusSaysWhatIsWrongWithAPool(t *testing.T) {
	unheard := func(s *snapshot) { s.pool.Unheard = []pool.Unheard{{By: "a", Host: "b"}} }
	const filtered = "HostsUnheard: a gets no heartbeats from b. Open UDP port 7000 between the hosts."
	for name, test := range map[string]struct {
		change       func(*snapshot)
		want, events string
	}{
		"nothing": {func(*snapshot) {}, "", ""},
		"no holder": {func(s *snapshot) {
			s.pool.Addresses[floating] = pool.Holding{Problem: pool.Problem{Reason: "NotOnSubnet", Message: "On a: no subnet"}}
		}, "NotOnSubnet: No host holds 192.0.2.100. On a: no subnet.", "NotOnSubnet"},
		"bindings wait": {func(s *snapshot) { s.waiting = 2 }, "PoolExhausted: The pool has no address left for 2 of", "PoolExhausted"},
		"an overlap": {func(s *snapshot) {
			s.others = []*v1alpha1.LBProvider{{ObjectMeta: metav1.ObjectMeta{Name: "other"}, Spec: v1alpha1.LBProviderSpec{Addresses: []string{"192.0.2.104/30"}}}}
		}, "PoolsOverlap: The pool overlaps that of other, from 192.0.2.104.", "PoolsOverlap"},
		"filtered heartbeats":        {unheard, filtered, "HostsUnheard"},
		"of a host that is draining": {func(s *snapshot) { unheard(s); turnNotReady(s.hosts[1], "Draining") }, "", ""},
		"under a new leader": {func(s *snapshot) {
			unheard(s)
			s.waiting = 1
			settle(t, s)
			s.pool.Unheard, s.pool.complete = nil, false
		}, filtered + " The pool has no address left for 1 of the bindings. Add to spec.addresses, or delete a binding.", ""},
	} {
		s := withPool(t)
		test.change(s)
		var got string
		var reasons []string
		for _, e := range settle(t, s) {
			reasons = append(reasons, e.reason)
		}
		if degraded := meta.FindStatusCondition(s.object.Status.Conditions, v1alpha1.ConditionDegraded); degraded != nil {
			got = degraded.Reason + ": " + degraded.Message
		}
		if !strings.HasPrefix(got, test.want) || (got == "") != (test.want == "") || strings.Join(reasons, " ") != test.events {
			t.Errorf("%s: got %q and the Events %v, want %q and %q", name, got, reasons, test.want, test.events)
		}
	}
}

func TestAPoolsCountsSaturateAndWaitForTheHosts(t *testing.T) {
	s := withPool(t)
	huge := new(big.Int).Lsh(big.NewInt(1), 64)
	s.pool.usage[v1alpha1.IPFamilyIPv6], s.pool.complete = pool.Usage{Total: huge, Free: huge}, false
	if got := s.poolStatus(); got.Total != 10 || got.Free != 9 || got.Addresses[0].Holders[0] != "a" {
		t.Errorf("before the hosts have listed, got %+v", got)
	}
	s.pool.complete = true
	if got := s.poolStatus(); got.Total != math.MaxInt64 || got.Free != math.MaxInt64 {
		t.Errorf("got %+v", got)
	}
}

func TestAddressesThatMoveTogetherShareAnEvent(t *testing.T) {
	many := []netip.Addr{floating}
	for range 249 {
		many = append(many, many[len(many)-1].Next())
	}
	const want = "[{Normal AddressMoved 192.0.2.100, 192.0.2.101, 192.0.2.102 and 247 more moved from a to b.}]"
	if got := fmt.Sprint(moveEvents(map[pool.Move][]netip.Addr{{From: "a", To: "b"}: many})); got != want {
		t.Errorf("got %s", got)
	}
}
