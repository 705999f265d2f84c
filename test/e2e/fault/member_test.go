//go:build e2e

package fault

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// A watch may be served by any etcd member, so the test injects a fault into each of the three in turn.
func TestFaultOneBadEtcdMemberChangesNothing(t *testing.T) {
	t.Parallel()
	c := &cluster{machines: map[part][]*machine{}}
	c.startEtcd(t)
	first := framework.StartServer(t, framework.ServerOptions{Etcd: c.etcd})
	framework.Leader(t, first)
	second := framework.StartServer(t, framework.ServerOptions{Join: first})
	replicas := []*framework.Server{first, second}
	framework.Exclusive(t)

	startAgent := func(name string, replica *framework.Server) *framework.Process {
		return framework.StartBackend(t, name, framework.Loopback).StartAgent(t, "web", []*framework.Server{replica}, "--lease-duration=2s", "--probe=none")
	}
	startAgent("at-first", first)
	startAgent("at-second", second)
	mortal := startAgent("mortal", second)
	checkStayedReady := watchStaysReady(t, second, "at-first", "at-second")
	expectExpiry := func(limit time.Duration) {
		t.Helper()
		mortal.Kill(t)
		killed := time.Now()
		framework.Within(t, limit, "the dead peer to expire", func() error {
			_, err := hasReason(t.Context(), second, "mortal", v1alpha1.ReasonLeaseExpired)
			return err
		})
		t.Logf("the dead peer expired after %v", time.Since(killed).Round(time.Millisecond))
		mortal.Start(t)
		awaitReady(t, second, "mortal")
	}

	awaitReady(t, second, "mortal")
	leader := c.etcdLeader(t)
	for _, step := range []struct {
		fault
		// limit is about twice the usual time to expiry. It is longer when etcd's leader fails, because the
		// new leader extends every lease by 3 s.
		limit time.Duration
	}{
		{fault{sever, etcdMember, 1}, 6 * time.Second},
		{fault{freeze, etcdMember, 2}, 6 * time.Second},
		{fault{sever, etcdMember, 0}, 12 * time.Second},
	} {
		t.Log(step.fault)
		index := (leader + step.index) % len(c.etcd.Members)
		heal := c.inject(t, step.harm, c.machines[etcdMember][index])
		expectExpiry(step.limit)
		for _, replica := range replicas {
			expectWorkingStorage(t, replica)
		}
		checkStayedReady()
		if got := strings.Count(first.Log()+second.Log(), `"Leading"`); got != 1 {
			t.Fatalf("there have been %d terms of leadership, want 1", got)
		}
		if step.index == 0 {
			break
		}
		heal()
		for _, replica := range replicas {
			awaitMemberInUse(t, replica, c.etcd.Members[index])
		}
	}

	// The last member is still cut off. A replica starts, and takes the lead, without it.
	third := framework.StartServer(t, framework.ServerOptions{Join: first})
	expectWorkingStorage(t, third)
	checkStayedReady()
	first.Stop(t)
	framework.Within(t, 4*time.Second, "another leader", func() error {
		if !second.Leads(t) && !third.Leads(t) {
			return fmt.Errorf("neither %s nor %s leads", second.Name, third.Name)
		}
		return nil
	})
	expectExpiry(8 * time.Second)
}

// expectWorkingStorage makes enough calls to reach every etcd member, and retries none.
func expectWorkingStorage(t *testing.T, replica *framework.Server) {
	t.Helper()
	// This is shorter than the 7 s after which an etcd member times a call out by itself.
	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
	defer cancel()
	peers := replica.Direct.Peering.PeerEndpoints(namespace)
	for range 4 {
		peer := paddedPeer("", 0)
		peer.GenerateName = "written-"
		peer, err := peers.Create(ctx, peer, metav1.CreateOptions{})
		framework.Must(t, err)
		// The watch cache can answer this only after its etcd watch has delivered the write.
		list, err := peers.List(ctx, metav1.ListOptions{ResourceVersion: peer.ResourceVersion, ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan})
		framework.Must(t, err)
		if !slices.ContainsFunc(list.Items, func(p v1alpha1.PeerEndpoint) bool { return p.Name == peer.Name }) {
			t.Fatalf("%s does not list %s", replica.Name, peer.Name)
		}
	}
}

func awaitMemberInUse(t *testing.T, replica *framework.Server, member *framework.EtcdMember) {
	t.Helper()
	subject := fmt.Sprintf("member=%q", strings.TrimPrefix(member.ClientURL, "http://"))
	replica.Await(t, replica.Name+" to use "+member.Name+" again", func() error {
		var last string
		for line := range strings.Lines(replica.Log()) {
			if strings.Contains(line, subject) {
				last = line
			}
		}
		if !strings.Contains(last, "Using an etcd member again") {
			return fmt.Errorf("its last word on the member is %q", last)
		}
		return nil
	})
}
