//go:build e2e

package fault

import (
	"cmp"
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var (
	seed   = flag.Uint64("seed", 8, "The seed of the fault schedule.")
	rounds = flag.Int("rounds", 0, "How many rounds of faults are drawn at random. 0 is enough for one of each kind.")
)

const faultsPerRound = 3

// newSchedule shuffles the faults into rounds, and adds two. One silences both replicas that do not lead. The
// last takes down every replica, every etcd member and the host cluster for three lease durations.
func newSchedule(random *rand.Rand, rounds int) []round {
	var schedule []round
	for len(schedule) < rounds {
		for faults := range slices.Chunk(newDeck(random), faultsPerRound) {
			schedule = append(schedule, round{faults: faults, duration: randomDuration(random)})
		}
	}

	onlyLeader := round{faults: []fault{{freeze, serverReplica, 1}, {partition, serverReplica, 2}}, duration: 2 * leaseDuration}
	outage := round{faults: []fault{{harm: []harm{kill, freeze}[random.IntN(2)], part: hostCluster}}, duration: 3 * leaseDuration}
	for i := range 3 {
		outage.faults = append(outage.faults, fault{basicHarms[random.IntN(3)], etcdMember, i}, fault{basicHarms[random.IntN(3)], serverReplica, i})
	}
	return append(schedule[:rounds], onlyLeader, outage)
}

// newDeck has every fault once, which makes six rounds.
func newDeck(random *rand.Rand) []fault {
	deck := []fault{
		{kill, hostCluster, 0}, {freeze, hostCluster, 0},
		{crash, balancerHost, random.IntN(2)}, {stall, balancerHost, random.IntN(2)},
		// etcd's leader answers lease keep-alives itself and its followers forward them, so sever one of each.
		{sever, etcdMember, 0}, {sever, etcdMember, 1 + random.IntN(2)},
		{sever, serverReplica, random.IntN(3)},
	}
	for _, harm := range basicHarms {
		deck = append(deck, fault{harm, serverReplica, random.IntN(3)}, fault{harm, etcdMember, random.IntN(3)}, fault{harm, balancerHost, random.IntN(2)})
	}
	for {
		random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		if !slices.ContainsFunc(slices.Collect(slices.Chunk(deck, faultsPerRound)), clash) {
			return deck
		}
	}
}

// clash tells whether one machine, or the link between two etcd members, would suffer two faults at once.
func clash(faults []fault) bool {
	for i, f := range faults {
		if slices.ContainsFunc(faults[:i], func(other fault) bool {
			return other.part == f.part && (other.index == f.index || other.harm == sever && f.harm == sever)
		}) {
			return true
		}
	}
	return false
}

// withLongOutage adds a round in which etcd is down for over a minute. That is long enough for the replicas to
// give up their connections and reach their maximum backoff.
func withLongOutage(schedule []round, random *rand.Rand) []round {
	outage := round{duration: 61 * time.Second}
	for i := range 3 {
		// Do not partition: after so long a partition, etcd's members take most of a minute to reconnect.
		outage.faults = append(outage.faults, fault{[]harm{kill, freeze}[random.IntN(2)], etcdMember, i})
	}
	return append([]round{outage}, schedule...)
}

// newEmbeddedSchedule is for replicas that are etcd's members. Each round harms one of them and a balancer
// host. Two more rounds take the quorum away, and then every replica.
func newEmbeddedSchedule(random *rand.Rand, rounds int) (schedule []round) {
	// The first leads the control loops, and the second etcd.
	targets := []fault{{part: serverReplica}, {part: etcdMember}, {part: serverReplica, index: 1}}
	replicaHarms, hostHarms := []harm{kill, freeze, partition, sever}, []harm{kill, freeze, partition, crash, stall}
	var order []int
	for len(order) < rounds {
		order = append(order, random.Perm(len(replicaHarms))...)
	}
	for n, i := range order[:rounds] {
		replica := targets[n%len(targets)]
		replica.harm = replicaHarms[i]
		host := fault{hostHarms[random.IntN(len(hostHarms))], balancerHost, random.IntN(2)}
		schedule = append(schedule, round{faults: []fault{replica, host}, duration: randomDuration(random)})
	}
	var all []fault
	for _, i := range random.Perm(3) {
		all = append(all, fault{basicHarms[random.IntN(3)], etcdMember, i})
	}
	return append(schedule, round{faults: all[:2], duration: 2 * leaseDuration}, round{faults: all, duration: 3 * leaseDuration})
}

func randomDuration(random *rand.Rand) time.Duration {
	return (time.Second + time.Duration(random.Int64N(int64(7*time.Second)))).Round(10 * time.Millisecond)
}

func TestFaultSchedule(t *testing.T) {
	t.Parallel()
	playSchedule(t, newSchedule, cmp.Or(*rounds, 6), (*cluster).startAggregated)
}

func TestClusterFaultSchedule(t *testing.T) {
	t.Parallel()
	playSchedule(t, newEmbeddedSchedule, cmp.Or(*rounds, 4), (*cluster).startEmbedded)
}

func playSchedule(t *testing.T, newSchedule func(*rand.Rand, int) []round, rounds int, startReplicas func(*cluster, *testing.T, framework.ServerOptions)) {
	// Log this first, because a panic or a timeout runs no cleanup.
	t.Logf("to run this again: make soak SEEDS=%d FAULT_ROUNDS=%d", *seed, rounds)
	random := rand.New(rand.NewPCG(*seed, 0))
	schedule := newSchedule(random, rounds)
	if *seed%5 == 0 {
		schedule = withLongOutage(schedule, random)
	}

	framework.Exclusive(t)
	c := startCluster(t, startReplicas)
	leases := newLeaseHistory(c)
	leases.createContested(t)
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
	for _, round := range schedule {
		c.play(t, round, c.agents[random.IntN(len(c.agents))], leases)
	}

	// The remaining rounds kill no replica, because a restart would hide a leak.
	settled := c.measureProcesses(t)
	t.Logf("processes: %+v", settled)
	for _, i := range random.Perm(3) {
		deposition := round{faults: []fault{{[]harm{freeze, partition, sever}[i], serverReplica, 0}}, depose: true, duration: 500 * time.Millisecond}
		c.play(t, deposition, c.agents[random.IntN(len(c.agents))], leases)
		t.Logf("processes: %+v", c.measureProcesses(t))
	}
	stop()
	clients.Wait()

	for _, load := range traffic {
		result := load.StopClean(t)
		if result.Succeeded == result.Answers[excused] {
			t.Error("no request went through the balancer")
		}
		t.Logf("requests through a balancer: %v", result.Answers)
	}
	churn.check(t)
	leases.check(t)
	framework.Eventually(t, "an admin's list, through the APIService if there is one", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		_, err := c.replicas[0].Peering.LBBindings(namespace).List(ctx, metav1.ListOptions{})
		return err
	})

	churn.cleanUp(t)
	c.awaitConvergence(t)
	framework.Eventually(t, "the use of resources to level off", func() error {
		after := c.measure(t)
		if err := after.within(before); err != nil {
			return err
		}
		return after.near(settled, before.processUsage)
	})
	t.Logf("resources before: %+v; after: %+v", before, c.measure(t))
}
