//go:build e2e

package database

import (
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// runScenario puts a cluster with one replica through everything that an operator may meet.
func (c *cluster) runScenario() {
	c.checkWritesNameTheirMember()
	c.awaitStatus(c.binding(), v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 2, Ready: 1, Failing: 1})
	c.checkDrainIsRefused()
	for range *switchovers {
		c.switchOver()
	}
	c.restartAgentOfReplica()
	dead := c.killPrimary()
	c.addReplica()
	c.awaitStatus(c.binding(), v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 3, Ready: 1, Failing: 1})
	c.killAgentOfPrimary()
	c.checkEvents(dead)
	c.reloadHAProxy()
	c.restartServer()
	// The primary still has no agent, so only the check can take it out.
	c.switchOver()
}

func (c *cluster) addReplica() {
	c.withoutFailures("a replica was added", providers, func() { c.addMember() })
}

// checkWritesNameTheirMember shows that the writers would notice a connection to a replica.
func (c *cluster) checkWritesNameTheirMember() {
	replica := c.replica()
	if reached, err := c.write(c.Context(), framework.HostPort(replica.address, c.port)); reached != replica.address || err == nil {
		c.Fatalf("a write to the replica at %s reached %q, with the error %v", replica.address, reached, err)
	}
}

func (c *cluster) checkDrainIsRefused() {
	c.withoutFailures("a drain of the primary was tried", providers, func() {
		_, err := c.server.TryKubectl(c, "", "peering", "drain", c.primary.name)
		for _, text := range []string{"last ready backend", bindingName(c.binding(), proxy), bindingName(c.binding(), haproxy)} {
			framework.Must(c, failsWith(err, text))
		}
	})
}

// restartAgentOfReplica makes a peer that fails the check turn Ready, however quick the switchovers were.
func (c *cluster) restartAgentOfReplica() {
	c.withoutFailures("a replica's agent restarted", providers, func() {
		replica := c.replica()
		replica.agent.Stop(c)
		c.awaitPeer(replica.name, v1alpha1.ReasonReleased)
		replica.agent.Start(c)
	})
}

func (c *cluster) killPrimary() (dead *member) {
	dead, next := c.primary, c.replica()
	c.step("killing %s", dead.name)
	dead.database.Kill(c)
	c.members = slices.DeleteFunc(c.members, func(m *member) bool { return m == dead })
	// Patroni promotes no replica until the dead primary's lock has expired.
	c.awaitStatus(c.binding(), v1alpha1.ReasonChecksFailing, v1alpha1.BackendCounts{Total: 2, Failing: 1})
	for _, w := range c.writers {
		w.allow(next)
	}
	framework.Must(c, c.promote(next))
	c.primary = next
	c.settle()
	return dead
}

func (c *cluster) killAgentOfPrimary() {
	c.withoutFailures("the primary had no agent", providers, func() {
		c.primary.agent.Kill(c)
		c.awaitPeer(c.primary.name, v1alpha1.ReasonLeaseExpired)
		c.keepWriting(time.Second, providers...)
		c.awaitStatus(c.binding(), v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 3, Ready: 1, Failing: 1})
	})
}

func (c *cluster) checkEvents(dead *member) {
	c.server.AwaitEvent(c, "PeerEndpoint", "default", dead.name, v1alpha1.ReasonNotReady)
	c.server.AwaitEvent(c, "PeerEndpoint", "default", c.primary.name, v1alpha1.ReasonLeaseExpired)
	for _, provider := range providers {
		for _, reason := range []string{"BackendFailing", "BackendPassing", v1alpha1.ReasonChecksFailing} {
			c.server.AwaitEvent(c, "LBBinding", "default", bindingName(c.binding(), provider), reason)
		}
	}
}

func (c *cluster) reloadHAProxy() {
	reload := func(cause func()) {
		before := c.haproxy.Reloads(c)
		cause()
		framework.Eventually(c, "HAProxy to reload", func() error {
			if c.haproxy.Reloads(c) == before {
				return fmt.Errorf("it is still at %d reloads", before)
			}
			return nil
		})
	}
	c.withoutFailures("a new spec reloaded HAProxy", providers, func() {
		for seconds := 600; seconds < 603; seconds++ {
			reload(func() {
				for _, provider := range providers {
					c.server.Kubectl(c, "patch", "lbbinding", bindingName(c.binding(), provider), "--type=merge",
						`--patch={"spec": {"idleTimeoutSeconds": `+strconv.Itoa(seconds)+`}}`)
				}
			})
		}
	})
	c.withoutFailures("a signal reloaded HAProxy", providers, func() {
		reload(func() { framework.Must(c, syscall.Kill(c.haproxy.Master(), syscall.SIGUSR2)) })
	})
}

// restartServer keeps the server away for longer than a lease lasts. The proxy is part of it, and goes with it.
func (c *cluster) restartServer() {
	c.withoutFailures("the server restarted", []string{haproxy}, func() {
		c.server.Kill(c)
		c.keepWriting(3*time.Second, haproxy)
		c.server.Start(c)
		c.server.WaitReady(c)
	})
	if c.balancer != nil {
		c.withoutFailures("peer-balancer restarted", providers, func() {
			c.balancer.Kill(c)
			c.balancer.Start(c)
			c.balancer.WaitListening(c)
		})
	}
}
