package proxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// poolOf has a Ready server on port 80 for each name. The one called "standby" is a standby.
func poolOf(spec provider.Spec, names ...string) *pool {
	spec.Listeners = []provider.Listener{{Port: 80, Protocol: v1alpha1.ProtocolTCP}}
	desired := &hostlb.Balancer{Spec: spec}
	for _, name := range names {
		desired.Servers = append(desired.Servers, hostlb.Server{
			ServerID: hostlb.ServerID{Listener: 80, Backend: name}, State: provider.BackendReady, Weight: 1, Standby: name == "standby",
		})
	}
	p := &pool{servers: map[hostlb.ServerID]*server{}}
	p.update(desired)
	return p
}

// visitor is a client that has asked for a server.
type visitor struct {
	*request
	done chan error
}

func (p *pool) visit(source byte) visitor {
	v := visitor{newRequest(80, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, source}), 1)), make(chan error, 1)}
	go func() { v.done <- p.acquire(v.request) }()
	synctest.Wait()
	return v
}

func (v visitor) waits() bool {
	synctest.Wait()
	return len(v.done) == 0
}

func (p *pool) setVerdict(name string, check v1alpha1.CheckVerdict) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.servers[hostlb.ServerID{Listener: 80, Backend: name}].health.CheckVerdict = check
	p.followChange()
}

func TestClientsWaitInOrderAndOnlyWhileEveryServerIsFull(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			limit := 1 + random.IntN(3)
			p := poolOf(provider.Spec{MaxConnectionsPerBackend: new(int32(limit))}, "a", "b", "standby")
			defer p.close()
			var present []visitor
			for step := range 100 {
				if served := min(len(present), 2*limit); served > 0 && random.IntN(2) == 0 {
					i := random.IntN(served)
					p.release(present[i].server)
					present = slices.Delete(present, i, i+1)
				} else {
					present = append(present, p.visit(1))
				}
				open := map[string]int{}
				for i, v := range present {
					if v.waits() != (i >= 2*limit) {
						t.Fatalf("seed %d, step %d: with room for %d, client %d waits: %t", seed, step, 2*limit, i, v.waits())
					} else if !v.waits() {
						open[v.server.Backend]++
					}
				}
				if open["a"] > limit || open["b"] > limit || open["standby"] > 0 {
					t.Fatalf("seed %d, step %d: a limit of %d gave %v", seed, step, limit, open)
				}
			}
		})
	}
}

func TestAClientWithAffinityWaitsForItsOwnServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := poolOf(provider.Spec{MaxConnectionsPerBackend: new(int32(1)), SessionAffinity: v1alpha1.SessionAffinityClientIP}, "a", "b")
		first, second, other := p.visit(1), p.visit(1), p.visit(2)
		if !second.waits() || other.waits() {
			t.Fatal("only the client whose server is full should wait")
		}
		if p.release(other.server); !second.waits() {
			t.Fatal("it took another server")
		}
		if p.release(first.server); second.waits() || second.server != first.server {
			t.Fatal("it did not get its own server")
		}
		third := p.visit(1)
		if p.setVerdict(first.server.Backend, v1alpha1.CheckFailing); third.waits() || third.server != other.server {
			t.Error("a client went on waiting for a server that gets no traffic")
		}
	})
}

func TestHowAWaitEnds(t *testing.T) {
	const pending, passing, failing = v1alpha1.CheckPending, v1alpha1.CheckPassing, v1alpha1.CheckFailing
	for name, test := range map[string]struct {
		full          bool
		before, after v1alpha1.CheckVerdict
		want          string
	}{
		"the server stays full":    {true, passing, passing, fmt.Sprint(errNoRoom, " after 10s")},
		"the full server fails":    {true, passing, failing, "standby after 1s"},
		"a first check passes":     {false, pending, passing, "a after 1s"},
		"a first check fails":      {false, pending, failing, "standby after 1s"},
		"a first check takes long": {false, pending, pending, "standby after 2s"},
	} {
		synctest.Test(t, func(t *testing.T) {
			p, start := poolOf(provider.Spec{MaxConnectionsPerBackend: new(int32(1))}, "a", "standby"), time.Now()
			if p.setVerdict("a", test.before); test.full {
				p.visit(1)
			}
			v := p.visit(1)
			time.Sleep(time.Second)
			p.setVerdict("a", test.after)
			var got string
			if err := <-v.done; err != nil {
				got = err.Error()
			} else {
				got = v.server.Backend
			}
			if got = fmt.Sprint(got, " after ", time.Since(start)); got != test.want {
				t.Errorf("%s: got %s, want %s", name, got, test.want)
			}
		})
	}
}

func TestClosingAPoolEndsEveryWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := poolOf(provider.Spec{MaxConnectionsPerBackend: new(int32(1))}, "a")
		p.visit(1)
		v := p.visit(1)
		if p.close(); v.waits() || !errors.Is(<-v.done, errNoBackend) {
			t.Error("the client was not turned away at once")
		}
	})
}
