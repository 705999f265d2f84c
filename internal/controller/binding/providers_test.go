package binding

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/tools/cache"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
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
