//go:build e2e

package database

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// member is one database server and its agent.
type member struct {
	name, address   string
	database, agent *framework.Process
}

// engine is a database with one primary, and replicas that refuse writes.
type engine interface {
	// start runs a member and waits until it serves: as a replica of primary, or as the primary if that is nil.
	start(t *testing.T, m, primary *member) *framework.Process
	// isPrimary returns nil if the member would pass the example's health check.
	isPrimary(m *member) error
	// replicates returns nil if the member follows the primary.
	replicates(m *member) error
	switchover(from, to *member) error
	// promote makes the only replica the primary, after the primary has died.
	promote(m *member) error
	// write writes over a new connection. It returns the IP of the member that answered, even if that refused.
	write(ctx context.Context, hostPort string) (reached string, err error)
}

// manifest describes an example with a binding named APP-primary.
type manifest struct {
	file, app  string
	port       int
	agentFlags []string
}

// cluster is a database behind an example's bindings, under steady writes through each provider.
//
// No connection may reach a member that the balancer has never seen pass, or has marked failing. The writers
// check that by banning a member for the periods in which one of the two is certain:
//
//   - from before it starts, because a replica cannot pass;
//   - from when it is known to be demoted, and the balancer has then reported that it fails.
//
// A ban is lifted just before the member's promotion is asked for.
type cluster struct {
	*site
	engine
	manifest
	writers map[string]*writer
	// members are those that live.
	members []*member
	primary *member
	added   int
}

func startCluster(s *site, e engine, m manifest, writesPerSecond int) *cluster {
	c := &cluster{site: s, engine: e, manifest: m}
	c.apply(example(s.T, m.file))
	c.primary = c.addMember()
	c.startWriters(m.port, writesPerSecond)
	c.settle()
	return c
}

func (c *cluster) startWriters(port, perSecond int) {
	c.writers = map[string]*writer{}
	for _, provider := range providers {
		c.writers[provider] = startWriter(c.T, provider, perSecond, func(ctx context.Context) (string, error) {
			return c.write(ctx, c.at(provider, port))
		})
	}
}

func (c *cluster) binding() string { return c.app + "-primary" }

func (c *cluster) step(format string, args ...any) {
	c.Helper()
	c.Log(time.Now().Format(clock), fmt.Sprintf(format, args...))
}

// addMember starts the agent last, so that the member takes connections by the time that the balancers know it.
func (c *cluster) addMember() *member {
	c.added++
	m := &member{name: fmt.Sprintf("%s-%d", c.app, c.added), address: framework.NewAddress(c)}
	for _, w := range c.writers {
		w.ban(m, "which had never passed the check")
	}
	m.database = c.start(c.T, m, c.primary)
	m.agent = framework.Start(c, c.agentCommand(m.name, c.app, m.address, c.agentFlags...))
	c.awaitPeer(m.name, v1alpha1.ReasonReady)
	c.members = append(c.members, m)
	return m
}

// replica returns the oldest replica.
func (c *cluster) replica() *member {
	return c.members[slices.IndexFunc(c.members, func(m *member) bool { return m != c.primary })]
}

// keepWriting returns when each provider has carried a write to the primary that was dialled after the period.
func (c *cluster) keepWriting(period time.Duration, providers ...string) {
	c.Helper()
	after := time.Now().Add(period)
	for _, provider := range providers {
		framework.Eventually(c, "writes to reach "+c.primary.name, func() error { return c.writers[provider].wroteTo(c.primary, after) })
	}
}

// settle waits until the replicas replicate, the balancers know every member's role, and writes succeed.
func (c *cluster) settle() {
	c.Helper()
	c.awaitVerdict(c.binding(), c.primary.name, v1alpha1.CheckPassing)
	for _, m := range c.members {
		if m != c.primary {
			m.database.Await(c, m.name+" to replicate", func() error { return c.replicates(m) })
			if m.agent.Running() {
				c.awaitPeer(m.name, v1alpha1.ReasonReady)
			}
			c.awaitVerdict(c.binding(), m.name, v1alpha1.CheckFailing)
		}
	}
	// A check's period and threshold are over by then, so a member that was let in by mistake has had its writes.
	c.keepWriting(2*time.Second, providers...)
}

// withoutFailures requires every write through these providers to succeed while f runs, and until all has settled.
func (c *cluster) withoutFailures(while string, providers []string, f func()) {
	c.Helper()
	c.step("%s", while)
	for _, provider := range providers {
		w := c.writers[provider]
		defer w.end(w.begin("failed while "+while, func(write write) bool { return write.err != nil }))
	}
	f()
	c.settle()
}

// switchOver hands the primary's role to the oldest replica.
func (c *cluster) switchOver() {
	c.Helper()
	from, to := c.primary, c.replica()
	c.step("switching over from %s to %s", from.name, to.name)
	for _, w := range c.writers {
		w.allow(to)
	}
	// The old primary may be back as a replica before the switchover returns, so watch it meanwhile.
	ctx, cancel := context.WithCancel(c.Context())
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer cancel()
	for _, w := range c.writers {
		watchers.Go(func() { c.banOnceFailing(ctx, w, from) })
	}
	framework.Eventually(c, "the switchover", func() error {
		if c.isPrimary(to) == nil {
			return nil
		}
		return c.switchover(from, to)
	})
	c.primary = to
	watchers.Wait()
	c.settle()
}

func (c *cluster) banOnceFailing(ctx context.Context, w *writer, m *member) {
	err := wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, framework.Timeout, true, func(context.Context) (bool, error) {
		return c.isPrimary(m) != nil && c.hasVerdict(bindingName(c.binding(), w.provider), m.name, v1alpha1.CheckFailing) == nil, nil
	})
	if err != nil {
		c.Errorf("%s never marked %s as failing: %v", w.provider, m.name, err)
		return
	}
	w.ban(m, "which was marked failing")
}
