//go:build e2e

package database

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/database/patroni"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var postgresExample = manifest{
	file: "postgres-patroni.yaml", app: "postgres", port: patroni.PostgresPort,
	agentFlags: []string{"--port=postgres=5432", "--port=patroni=8008"},
}

func TestDatabasePatroni(t *testing.T) {
	t.Parallel()
	s := newSiteOn(t, framework.NewHost(t), framework.NewHost(t))
	members := patroni.NewCluster(t)
	members.Callbacks = func(member string) string {
		return strings.ReplaceAll(framework.CodeWith(t, "docs/databases.md", "on_role_change"), "pg-1", member)
	}
	members.Env = []string{
		"KUBECONFIG=" + s.server.Kubeconfig, "KUBECACHEDIR=" + framework.TempDir(t),
		"PATH=" + filepath.Dir(framework.Tool(t, "kubectl", "")) + ":" + os.Getenv("PATH"),
	}
	c := startCluster(s, postgres{members}, postgresExample, 20)
	awaitReads(c, c.primary)
	c.addReplica()
	checkReadsReachTheReplica(c)
	awaitReads(c, c.replica())
	c.runScenario()
	checkReadsReachTheReplica(c)
	awaitReads(c, c.replica())

	c.step("killing the last replica while the server is down")
	c.awaitStatus(readsBinding, v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 3, Ready: 1})
	c.server.Kill(c)
	c.replica().database.Kill(c)
	awaitReadsThrough(c, haproxy, c.primary)
}

const readsBinding, readsPort = "postgres-reads", 5434

// awaitReads waits until the read port leads to this member alone.
func awaitReads(c *cluster, want *member) {
	for _, provider := range providers {
		awaitReadsThrough(c, provider, want)
	}
}

func awaitReadsThrough(c *cluster, provider string, want *member) {
	framework.Eventually(c, "reads through "+provider+" to reach only "+want.name, func() error {
		for range 6 {
			if reached, err := c.write(c.Context(), c.at(provider, readsPort)); reached != want.address {
				return fmt.Errorf("one reached %q: %w", reached, err)
			}
		}
		return nil
	})
}

func checkReadsReachTheReplica(c *cluster) {
	const binding, port = "postgres-replicas", 5433
	replica := c.replica()
	c.awaitVerdict(binding, replica.name, v1alpha1.CheckPassing)
	c.awaitVerdict(binding, c.primary.name, v1alpha1.CheckFailing)
	for _, provider := range providers {
		for range 4 {
			if reached, err := c.write(c.Context(), c.at(provider, port)); reached != replica.address {
				c.Errorf("through %s, the replicas' port led to %q and not to %s: %v", provider, reached, replica.address, err)
			}
		}
	}
}

type postgres struct{ cluster *patroni.Cluster }

func (p postgres) start(t *testing.T, m, _ *member) *framework.Process {
	return p.cluster.Add(t, m.name, m.address)
}

func (postgres) isPrimary(m *member) error { return patroni.IsPrimary(m.address) }

func (postgres) replicates(m *member) error { return patroni.Replicates(m.address) }

func (postgres) switchover(from, to *member) error {
	return patroni.Switchover(from.address, from.name, to.name)
}

// promote leaves the failover to Patroni.
func (postgres) promote(*member) error { return nil }

func (postgres) write(ctx context.Context, hostPort string) (string, error) {
	return patroni.Write(ctx, hostPort)
}
