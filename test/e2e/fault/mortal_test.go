//go:build e2e

package fault

import (
	"fmt"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	mortalName   = "mortal"
	survivorName = "survivor"
	// leaveLimit allows for an election in etcd (3 s), a change of leader (7 s) and the new leader's grace
	// period for leases (3 s).
	leaveLimit = 20 * time.Second
)

// mortal is a backend that is killed with its agent in every round. It has its own binding, because its death
// may fail requests. That binding also has the peer "survivor", because a binding that loses all its peers
// keeps them as backends.
type mortal struct {
	backend *framework.Backend
	agent   *framework.Process
	// otherAgent is the program of the version that is not running.
	otherAgent string
	revivals   int
}

func (c *cluster) startMortal(t *testing.T) {
	lease := fmt.Sprint("--lease-duration=", leaseDuration)
	framework.StartBackend(t, survivorName, framework.NewAddress(t)).StartAgent(t, mortalName, c.replicas, lease)
	c.mortal.backend = framework.StartBackend(t, mortalName, framework.NewAddress(t))
	c.mortal.agent = c.mortal.backend.StartAgent(t, mortalName, c.replicas, lease)
	c.mortal.otherAgent = framework.Released(t, "peer-agent")
	_, err := c.replicas[0].Direct.Peering.LBBindings(namespace).Create(t.Context(), framework.NewBinding(mortalName, mortalName), metav1.CreateOptions{})
	framework.Must(t, err)
	awaitReady(t, c.replicas[0], survivorName)
	awaitReady(t, c.replicas[0], mortalName)
}

// kill ends the agent first, so that it cannot report the failure and only the lease's expiry reveals it.
func (m *mortal) kill(t *testing.T) {
	m.agent.Kill(t)
	m.backend.Close()
}

// revive gives the peer the released agent and today's in turn, so each takes the lease from the other.
func (m *mortal) revive(t *testing.T, replica *framework.Server) {
	// At its fourth death the peer would be flapping, and each round would wait 20 s for it. A new object has
	// no such past.
	if m.revivals++; m.revivals%3 == 0 {
		deletePeer(t, replica, mortalName)
	}
	m.agent.Path, m.otherAgent = m.otherAgent, m.agent.Path
	m.backend = framework.StartBackend(t, mortalName, m.backend.Address)
	m.agent.SetFlags(fmt.Sprint("--port=http=", m.backend.Port))
	m.agent.Start(t)
	awaitReady(t, replica, mortalName)
}

// expectDeadToLeave waits until every replica shows the mortal peer as expired and no HAProxy sends to it. It
// skips the machines in harmed.
func (c *cluster) expectDeadToLeave(t *testing.T, harmed []*machine) {
	t.Helper()
	start, address := time.Now(), framework.HostPort(c.mortal.backend.Address, c.mortal.backend.Port)
	framework.Within(t, leaveLimit, "the dead backend to leave", func() error {
		for i, replica := range c.replicas {
			if slices.Contains(harmed, c.machines[serverReplica][i]) {
				continue
			}
			if _, err := hasReason(t.Context(), replica, mortalName, v1alpha1.ReasonLeaseExpired); err != nil {
				return fmt.Errorf("at %s: %w", replica.Name, err)
			}
		}
		for i, balancer := range c.balancers {
			if slices.Contains(harmed, c.machines[balancerHost][i]) {
				continue
			}
			listeners, err := running(t, balancer)
			if err != nil {
				return err
			}
			for _, servers := range listeners {
				if slices.Contains(servers, address) {
					return fmt.Errorf("HAProxy at %s still sends to it", balancer.Address)
				}
			}
		}
		return nil
	})
	t.Logf("waited %v for the dead backend to leave", time.Since(start).Round(time.Millisecond))
}
