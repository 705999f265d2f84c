package binding

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// scriptedLBProviders lets a test decide when the LBProviders are known, and what they are.
type scriptedLBProviders struct {
	notify func(map[string]providerconfig.Joined)
	synced atomic.Bool
}

func (p *scriptedLBProviders) Notify(changed func(map[string]providerconfig.Joined)) {
	p.notify = changed
}
func (p *scriptedLBProviders) HasSynced() bool                                        { return p.synced.Load() }
func (p *scriptedLBProviders) DrainWaitsFor(context.Context, cache.ObjectName) string { return "" }

func (p *scriptedLBProviders) set(all map[string]providerconfig.Joined) {
	p.notify(all)
	p.synced.Store(true)
}

// synctest also fails this test if a provider that has gone leaves a goroutine.
func TestProvidersComeAndGoDuringATerm(t *testing.T) {
	runScenario(t, func(s *scenario) {
		providers := &scriptedLBProviders{}
		offer := func(p *providerconfig.Provider, hosts int, ports ...providerconfig.PortRange) {
			providers.set(map[string]providerconfig.Joined{"fake": {Provider: p, Hosts: hosts, Allow: &providerconfig.Allow{Ports: ports}}})
		}
		s.stop()
		s.c, s.stop = leadWith(s.world, nil, providers)
		// A leader that does not know the LBProviders yet says nothing.
		s.want(time.Minute, "1+1/2 Ready")
		first := &providerconfig.Provider{Provider: s.world}
		offer(first, 1)
		s.want(time.Second, "1+1/2 Ready")

		// The waits make the backoffs long, so that only being woken is prompt.
		offer(first, 1, "443")
		s.want(promptly, "1+1/2 Ready NoLongerAllowed", "NoLongerAllowed")
		s.want(time.Hour, "1+1/2 Ready NoLongerAllowed")
		offer(first, 1)
		s.want(promptly, "1+1/2 Ready", "Recovered")

		offer(first, 0)
		s.want(time.Hour, "0+0/2 NoHosts", "NoHosts")
		offer(first, 1)
		s.want(promptly, "1+1/2 Ready", "Ready")

		providers.set(nil)
		s.want(time.Hour, "1+1/2 UnknownProvider", "UnknownProvider")
		offer(&providerconfig.Provider{Provider: s.world}, 1)
		s.want(promptly, "1+1/2 Ready", "Ready")
		s.setPeer("c", v1alpha1.ReasonReady)
		s.want(time.Second, "2+1/3 Ready")
	})
}

// A provider of the file has no hosts once they are all revoked, and only its calls say so.
func TestABindingIsNotReadyWhileItsProviderAnswersThatItHasNoHosts(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.locked(func() {
			s.beforeEnsure = func() error {
				return &provider.RefusedError{Reason: v1alpha1.ReasonNoHosts, Message: "all are revoked"}
			}
		})
		s.want(2*simulatedResync, "0+0/2 NoHosts", "NoHosts")
		s.locked(func() {
			if accepted := conditionOf(&s.bindings["web"].Status, v1alpha1.ConditionAccepted); accepted.Status != metav1.ConditionTrue {
				t.Errorf("nothing is wrong with the spec, and yet: %+v", accepted)
			}
			peer := become(newPeer("a", "0"), v1alpha1.ReasonDraining)
			meta.SetStatusCondition(&peer.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionDrained, Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonDraining})
			// Revoked hosts are no longer the installation's.
			clear(s.balancers)
			store(s.world, peersResource, s.peers, peer)
		})
		time.Sleep(time.Second)
		s.locked(func() {
			if conditions := s.peers["a"].Status.Conditions; !meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionDrained) {
				t.Errorf("the drain waits for a provider with no hosts: %+v", conditions)
			}
		})
	})
}

// The host that replaces a provider's only one starts empty, and gives a port to the first binding that asks.
func TestBalancersThatRanBeforeReachAProvidersFirstHostBeforeOtherSpecs(t *testing.T) {
	runScenario(t, func(s *scenario) {
		providers, p := &scriptedLBProviders{}, &providerconfig.Provider{Provider: s.world}
		offer := func(hosts int) {
			providers.set(map[string]providerconfig.Joined{"fake": {Provider: p, Hosts: hosts, Allow: &providerconfig.Allow{}}})
		}
		wantBalancers := func(after time.Duration, want ...string) {
			t.Helper()
			time.Sleep(after)
			s.locked(func() {
				if got := slices.Sorted(maps.Keys(s.balancers)); !slices.Equal(got, want) {
					t.Errorf("the host has the balancers %q, want %q", got, want)
				}
			})
		}
		s.stop()
		s.c, s.stop = leadWith(s.world, nil, providers)
		offer(0)
		s.locked(func() {
			clear(s.balancers)
			store(s.world, bindingsResource, s.bindings, newBinding("rival"))
		})
		wantBalancers(time.Hour)

		offer(1)
		wantBalancers(promptly, "web")
		offer(2)
		wantBalancers(promptly, "web")
		wantBalancers(restoreTimeout, "rival", "web")
	})
}
