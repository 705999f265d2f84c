//go:build e2e

package database

import (
	"context"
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
	c := startCluster(s, postgres{patroni.NewCluster(t)}, postgresExample, 20)
	c.addReplica()
	checkReadsReachTheReplica(c)
	c.runScenario()
	checkReadsReachTheReplica(c)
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
