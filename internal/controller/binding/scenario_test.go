package binding

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// promptly is how soon, on the fake clock, a changed verdict must be in status.
const promptly = 100 * time.Millisecond

// scenario is the simulation's world without random faults. It starts with the binding
// web, which trusts its health check, and the peers a, which passes, and b, which fails.
type scenario struct {
	*world
	c    *Controller
	stop func()
}

func runScenario(t *testing.T, play func(*scenario)) {
	synctest.Test(t, func(t *testing.T) {
		s := &scenario{world: newWorld(t, 0), stop: func() {}}
		s.faulty, s.failsOn["b"] = false, "12"
		binding := newBinding("web")
		trustCheck(&binding.Spec)
		store(s.world, bindingsResource, s.bindings, binding)
		s.setPeer("a", v1alpha1.ReasonReady)
		s.setPeer("b", v1alpha1.ReasonReady)
		s.newLeader()
		defer func() { s.stop() }()
		s.want(time.Second, "1+1/2 Ready", "BackendFailing b fails the health check: status 503", "Ready")
		play(s)
	})
}

func (s *scenario) newLeader() {
	s.stop()
	s.c, s.stop = lead(s.world, &providerconfig.Provider{Provider: s.world})
}

func (s *scenario) setPeer(name, reason string) {
	s.locked(func() { store(s.world, peersResource, s.peers, become(newPeer(name, "0"), reason)) })
}

func (s *scenario) edit(change func(*v1alpha1.LBBindingSpec)) {
	s.locked(func() {
		binding := s.bindings["web"].DeepCopy()
		binding.Generation++
		change(&binding.Spec)
		store(s.world, bindingsResource, s.bindings, binding)
	})
}

// want lets time pass. It then checks the status, as "ready+failing/total" with the reasons
// of Ready and Degraded, and how the events since the last call begin.
func (s *scenario) want(after time.Duration, status string, events ...string) {
	s.t.Helper()
	time.Sleep(after)
	s.mu.Lock()
	defer s.mu.Unlock()
	stored := &s.bindings["web"].Status
	got := fmt.Sprintf("%d+%d/%d %s %s", stored.Backends.Ready, stored.Backends.Failing, stored.Backends.Total,
		conditionOf(stored, v1alpha1.ConditionReady).Reason, conditionOf(stored, v1alpha1.ConditionDegraded).Reason)
	if strings.TrimSpace(got) != status || !slices.EqualFunc(s.events, events, strings.HasPrefix) {
		s.t.Errorf("\n got %s %q\nwant %s %q", got, s.events, status, events)
	}
	s.events = nil
}

// wantKept checks which lost peers may not be deleted.
func (s *scenario) wantKept(want string) {
	s.t.Helper()
	got := ""
	for _, name := range []string{"a", "b"} {
		if s.c.KeepsLostPeer(become(newPeer(name, "0"), v1alpha1.ReasonLeaseExpired)) {
			got += name
		}
	}
	if got != want {
		s.t.Errorf("the lost peers %q are kept, want %q", got, want)
	}
}
