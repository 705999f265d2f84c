//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// lostLeader kills the replica that leads both etcd and the control loops, and an agent with it. It reports
// the worst of three times.
func lostLeader(t *testing.T) figures {
	cluster := framework.StartCluster(t, 3, siteOptions(currentBuild(t).server))
	size, measured := fleetOf(1000), figures{}
	s := newSite(t, size, cluster.Replicas...)
	agents := s.startFleet(t, currentBuild(t).fleet, true)
	var urls []string
	for _, replica := range cluster.Replicas {
		urls = append(urls, replica.URL())
	}
	framework.Must(t, agents.client.Call("Machines.UseServers", urls, &fleet.None{}))
	agents.join(t, s.issue(t, size, shortLease))
	if err := s.awaitJoined(t, size); err != nil {
		measured.discard(err, "failover-*")
		return measured
	}

	host := framework.NewMachine(t, "lb-1", framework.NewHost(t)).Run(t, cluster.Invite(t, "balancer", "--provider=edge"))
	binding := framework.NewBinding("web", "web")
	binding.Spec.Provider = "edge"
	_, err := cluster.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	url := host.URL(int(binding.Spec.Ports[0].Port))
	// The backends go on answering, so that only the balancer's list decides who gets traffic.
	startAgent := func(name string) *framework.Process {
		s.watch.markUnhealthy(name) // It is not of the fleet.
		agent := framework.StartBackend(t, name, framework.NewAddress(t)).StartAgent(t, "web", cluster.Replicas, "--lease-duration="+shortLease.String())
		framework.Must(t, awaitAnswers(url, name, 1))
		return agent
	}
	startAgent("steady")

	var writes, departures []float64
	for i := range 3 {
		victim := startAgent(fmt.Sprint("victim-", i))
		leader := cluster.LeaderOfBoth(t)
		survivor := cluster.Replicas[(slices.Index(cluster.Replicas, leader)+1)%3]
		time.Sleep(shortLease) // The victim is on a stream by then.
		killed := time.Now()
		leader.Kill(t)
		victim.Kill(t)
		writes = append(writes, firstWrite(t, survivor).Sub(killed).Seconds())
		framework.Must(t, awaitAnswers(url, "steady", answersThatProveOut))
		departures = append(departures, time.Since(killed).Seconds())
		leader.Start(t)
		cluster.AwaitWhole(t)
		if _, err := s.awaitHealthy(t, time.Minute); err != nil {
			measured.discard(err, "failover-*")
			return measured
		}
	}
	return figures{
		"failover-writes": slices.Max(writes), "failover-writes/best": slices.Min(writes),
		"failover-dead-peer": slices.Max(departures), "failover-dead-peer/best": slices.Min(departures),
		"failover-expiries": s.watch.takeFalseExpiries(),
	}
}

// firstWrite returns when a write is first acknowledged. It sends twenty a second, since one that etcd has
// passed on to the dead leader fails only after 7 s.
func firstWrite(t *testing.T, replica *framework.Server) time.Time {
	var first atomic.Pointer[time.Time]
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	defer cancel()
	for ; first.Load() == nil; time.Sleep(50 * time.Millisecond) {
		framework.Must(t, ctx.Err())
		go func() {
			patch := fmt.Appendf(nil, `{"metadata": {"annotations": {"written": "%d"}}}`, time.Now().UnixNano())
			if _, err := replica.Peering.LBBindings(namespace).Patch(ctx, "web", types.MergePatchType, patch, metav1.PatchOptions{}); err == nil {
				first.CompareAndSwap(nil, new(time.Now()))
			}
		}()
	}
	return *first.Load()
}
