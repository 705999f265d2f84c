//go:build e2e

package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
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
	// kill and freeze affect one process. On a balancer host that is peer-balancer, and HAProxy keeps running.
	kill   harm = "kill"
	freeze harm = "freeze"
	// crash kills, and stall freezes, both peer-balancer and HAProxy on a balancer host.
	crash harm = "crash"
	stall harm = "stall"
	// partition cuts a machine off from everything.
	partition harm = "partition"
	// sever cuts a machine off from the etcd members only. Clients still reach it, so it could give them wrong
	// answers.
	sever harm = "sever"
)

var basicHarms = []harm{kill, freeze, partition}

type fault struct {
	harm harm
	part part
	// index counts from whichever replica or etcd member leads when the round begins.
	index int
}

func (f fault) String() string { return fmt.Sprintf("%s:%s+%d", f.harm, f.part, f.index) }

// round is a set of faults that are in effect at the same time.
type round struct {
	faults   []fault
	duration time.Duration
	// depose starts the duration only once another replica has become the leader.
	depose bool
}

// count tells how many of the faults are in one part.
func (r round) count(p part) (n int) {
	for _, f := range r.faults {
		if f.part == p {
			n++
		}
	}
	return n
}

// waitsForExpiry reports whether the faults stay in effect until the dead backend has left the balancers. That
// needs an etcd quorum and one replica. Short rounds do not wait, unless they sever an etcd member, which is
// the one fault that etcd's clients cannot detect.
func (r round) waitsForExpiry() bool {
	seversMember := slices.ContainsFunc(r.faults, func(f fault) bool { return f.harm == sever && f.part == etcdMember })
	return r.count(etcdMember) <= 1 && r.count(serverReplica) <= 2 && (r.duration > leaseDuration || seversMember)
}

// hidesTheLeader reports whether both followers fail, and at least one does so silently instead of refusing
// connections. The released agent tries them in turn, and then needs longer than its lease to reach the
// leader. Today's client tries them side by side.
func (r round) hidesTheLeader() bool {
	var followers, silent int
	for _, f := range r.faults {
		if f.part == serverReplica && f.index > 0 {
			if followers++; f.harm != kill {
				silent++
			}
		}
	}
	return r.count(serverReplica) == 2 && followers == 2 && silent > 0
}

// play injects a round's faults, heals them, and checks that the cluster recovers.
func (c *cluster) play(t *testing.T, r round, agent *framework.Process, leases *leaseHistory) {
	var sessions []*framework.Session
	for _, balancer := range c.balancers {
		sessions = append(sessions, c.openSession(t, balancer))
	}
	leader := framework.Leader(t, c.replicas...)
	first := map[part]int{serverReplica: slices.Index(c.replicas, leader), etcdMember: c.etcdLeader(t)}

	checkStayedReady := c.watchLiving(t, r, agent)
	kept := leases.keepStreams(t, 1)

	began := time.Now()
	t.Logf("%s %v for %v, counting from %v", began.Format(time.StampMilli), r.faults, r.duration, first)
	var healings []func()
	var harmed []*machine
	for _, f := range r.faults {
		machines := c.machines[f.part]
		m := machines[(first[f.part]+f.index)%len(machines)]
		healings, harmed = append(healings, c.inject(t, f.harm, m)), append(harmed, m)
	}
	displaced := leases.displace(t, kept)
	c.mortal.kill(t)
	// The restarted agent has to take its lease over while the faults are in effect.
	agent.Kill(t)
	agent.Start(t)
	if r.depose {
		framework.Leader(t, slices.DeleteFunc(slices.Clone(c.replicas), func(s *framework.Server) bool { return s == leader })...)
	}
	elapsed := time.After(r.duration)
	if r.waitsForExpiry() {
		c.expectDeadToLeave(t, harmed)
	}
	<-elapsed

	for _, heal := range healings {
		heal()
	}
	healed := time.Now()
	wait := leases.revisit(t, began)
	c.awaitMachines(t)
	wait()
	displaced()
	ready := time.Now()
	c.expectDeadToLeave(t, nil)
	c.mortal.revive(t, c.replicas[0])
	// Check convergence in every round, because a later change of leader could repair a mistake and so hide
	// it.
	c.pauseClients.Lock()
	defer c.pauseClients.Unlock()
	c.awaitConvergence(t)
	t.Logf("the faults lasted %v, ready after %v, converged after %v", healed.Sub(began).Round(time.Millisecond), ready.Sub(healed).Round(time.Millisecond), time.Since(healed).Round(time.Millisecond))

	checkStayedReady()
	c.awaitStreams(t)
	for i, session := range sessions {
		if !slices.Contains(r.faults, fault{crash, balancerHost, i}) {
			session.Expect(t, session.Backend)
		}
		_ = session.Close()
	}
}

func (c *cluster) inject(t *testing.T, harm harm, m *machine) (heal func()) {
	switch harm {
	case kill:
		m.Kill(t)
		return func() { m.Start(t) }
	case freeze:
		m.Freeze(t)
		return func() { m.Resume(t) }
	case crash:
		// m.ready counts the end of this outage, once HAProxy is back.
		m.cuts.Add(1)
		m.Kill(t)
		framework.Must(t, m.haproxy.Signal(syscall.SIGKILL))
		return func() { m.Start(t) }
	case stall:
		m.cuts.Add(1)
		m.Freeze(t)
		framework.Must(t, m.haproxy.Signal(syscall.SIGSTOP))
		return func() {
			framework.Must(t, m.haproxy.Signal(syscall.SIGCONT))
			m.Resume(t)
			m.cuts.Add(1)
		}
	case partition:
		m.cuts.Add(1)
		m.Host.Cut(t)
		return func() {
			m.Host.Heal(t)
			m.cuts.Add(1)
		}
	default:
		var members []*framework.Host
		for _, member := range c.machines[etcdMember] {
			if member != m {
				members = append(members, member.Host)
			}
		}
		return m.Host.CutFrom(t, members...)
	}
}

func (c *cluster) awaitMachines(t *testing.T) {
	for _, part := range []part{balancerHost, etcdMember, hostCluster, serverReplica} {
		for _, m := range c.machines[part] {
			if !m.Running() {
				// On a busy machine, kube-apiserver can take longer to start than a replica waits for it.
				if log := strings.TrimSpace(m.Log()); !strings.HasPrefix(log[strings.LastIndex(log, "\n")+1:], "Error: cannot reach the host") {
					t.Fatalf("%s ended by itself", m.Name)
				}
				m.Start(t)
			}
			m.ready(t)
		}
	}
}

// etcdLeader returns the index of the member that leads.
func (c *cluster) etcdLeader(t *testing.T) (index int) {
	framework.Eventually(t, "a leader of etcd", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		index = slices.IndexFunc(c.store.Endpoints(), func(url string) bool {
			status, err := c.store.Status(ctx, url)
			return err == nil && status.Leader == status.Header.MemberId
		})
		if index < 0 {
			return errors.New("no member says that it leads")
		}
		return nil
	})
	return index
}
