//go:build e2e

package fault

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var (
	seed   = flag.Uint64("seed", 1, "The seed of the fault schedule.")
	rounds = flag.Int("rounds", 4, "How many rounds of faults come before the total outage.")
)

type part string

const (
	serverReplica part = "replica"
	etcdMember    part = "etcd"
	balancerHost  part = "balancer"
	hostCluster   part = "kube-apiserver"
)

type harm string

const (
	kill      harm = "kill"
	freeze    harm = "freeze"
	partition harm = "partition"
)

var harms = []harm{kill, freeze, partition}

type fault struct {
	harm  harm
	part  part
	index int
}

// round is faults that hold at once.
type round struct {
	faults     []fault
	hold, rest time.Duration
}

// newSchedule deals faults from a shuffled deck, and ends with every replica, every
// etcd member and the host down for three lease durations.
func newSchedule(random *rand.Rand, rounds int) []round {
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(random.Int64N(int64(most-least)))).Round(10 * time.Millisecond)
	}
	var schedule []round
	var deck []fault
	for range rounds {
		if len(deck) == 0 {
			deck = []fault{{harm: kill, part: hostCluster}, {harm: freeze, part: hostCluster}}
			for _, harm := range harms {
				deck = append(deck, fault{harm, serverReplica, random.IntN(3)}, fault{harm, etcdMember, random.IntN(3)}, fault{harm, balancerHost, random.IntN(2)})
			}
			random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		// The longer holds outlast the election's lease.
		next := round{hold: between(time.Second, 8*time.Second), rest: between(0, 2*time.Second)}
		// One machine suffers one fault at a time, so a clash stays in the deck.
		deck = slices.DeleteFunc(deck, func(f fault) bool {
			clash := slices.ContainsFunc(next.faults, func(other fault) bool { return other.part == f.part && other.index == f.index })
			if clash || len(next.faults) == 3 {
				return false
			}
			next.faults = append(next.faults, f)
			return true
		})
		schedule = append(schedule, next)
	}

	outage := round{faults: []fault{{harm: harms[random.IntN(2)], part: hostCluster}}, hold: 3 * leaseDuration, rest: 2 * leaseDuration}
	for i := range 3 {
		outage.faults = append(outage.faults, fault{harms[random.IntN(3)], etcdMember, i}, fault{harms[random.IntN(3)], serverReplica, i})
	}
	return append(schedule, outage)
}

func TestFaultSchedule(t *testing.T) {
	t.Parallel()
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("seed %d; to run it again: make soak SEEDS=%[1]d FAULT_ROUNDS=%d", *seed, *rounds)
		}
	})
	c := startCluster(t)
	leases := newLeaseHistory(t, c)
	churn := newChurn(t, c)
	before := c.measure(t)

	traffic := c.startTraffic(t)
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for i, client := range []func(context.Context, *rand.Rand){churn.annotate, churn.peers, churn.bindings, leases.contend, leases.contend, leases.contend} {
		clients.Go(func() { client(ctx, rand.New(rand.NewPCG(*seed, uint64(i+1)))) })
	}
	random := rand.New(rand.NewPCG(*seed, 0))
	for _, round := range newSchedule(random, *rounds) {
		t.Logf("%s %v for %v", time.Now().Format("15:04:05.000"), round.faults, round.hold)
		c.play(t, round, c.agents[random.IntN(len(c.agents))])
	}
	stop()
	clients.Wait()

	t.Logf("%s healed", time.Now().Format("15:04:05.000"))
	c.awaitConvergence(t)
	t.Logf("%s converged", time.Now().Format("15:04:05.000"))
	for _, load := range traffic {
		result := load.StopClean(t)
		if result.Succeeded == result.Answers[excused] {
			t.Error("no request went through the balancer")
		}
		t.Logf("requests through a balancer: %v", result.Answers)
	}
	churn.check(t)
	leases.check(t)

	churn.cleanUp(t)
	c.awaitConvergence(t)
	framework.Eventually(t, "the use of resources to level off", func() error { return c.measure(t).within(before) })
	t.Logf("resources before: %+v; after: %+v", before, c.measure(t))
}

// play does the harm, undoes it, and waits until every machine works again.
func (c *cluster) play(t *testing.T, r round, agent *framework.Process) {
	for _, f := range r.faults {
		switch m := c.machines[f.part][f.index]; f.harm {
		case kill:
			m.Kill(t)
		case freeze:
			m.Freeze(t)
		case partition:
			m.cuts.Add(1)
			m.host.Cut(t)
		}
	}
	// Its successor has to take the lease over in the midst of all that.
	agent.Kill(t)
	agent.Start(t)
	time.Sleep(r.hold)

	for _, f := range r.faults {
		switch m := c.machines[f.part][f.index]; f.harm {
		case kill:
			m.Start(t)
		case freeze:
			m.Resume(t)
		case partition:
			m.host.Heal(t)
			m.cuts.Add(1)
		}
	}
	for _, part := range []part{etcdMember, hostCluster, serverReplica, balancerHost} {
		for _, m := range c.machines[part] {
			if !m.Running() {
				// On a busy machine the host can take longer to start than a replica waits for it.
				if log := strings.TrimSpace(m.Log()); !strings.HasPrefix(log[strings.LastIndex(log, "\n")+1:], "Error: cannot reach the host") {
					t.Fatalf("%s ended by itself", m.Name)
				}
				m.Start(t)
			}
			m.ready(t)
		}
	}
	time.Sleep(r.rest)
}

func (f fault) String() string { return fmt.Sprintf("%s:%s-%d", f.harm, f.part, f.index) }
