//go:build e2e

package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/go-logr/logr"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// releasedName is the backend of "web" that has the released agent. The others have today's.
	releasedName = "web-1"
	plainName    = "plain"
)

func (c *cluster) startAgents(t *testing.T) {
	for i := range 3 {
		backend := framework.StartBackend(t, fmt.Sprint("web-", i), framework.NewAddress(t))
		command := backend.AgentCommand(t, "web", slices.Concat(c.replicas[i:], c.replicas[:i]), fmt.Sprint("--lease-duration=", leaseDuration))
		if backend.Name == releasedName {
			command.Path = framework.Released(t, "peer-agent")
		}
		c.backends, c.agents = append(c.backends, backend), append(c.agents, framework.Start(t, command))
	}
	c.startPlainPeer(t)
}

// startPlainPeer runs today's pkg/heartbeat on the agent's transport, but with plain heartbeats only.
func (c *cluster) startPlainPeer(t *testing.T) {
	var servers []string
	for _, replica := range c.replicas {
		servers = append(servers, replica.URL())
	}
	client, err := failover.NewClient(framework.LoadConfig(t, c.replicas[0].Issue(t, "peer", plainName, "--labels=app="+plainName)), servers, namespace)
	framework.Must(t, err)
	peer := framework.StartBackend(t, plainName, framework.NewAddress(t)).Peer(plainName)
	peer.Namespace, peer.Spec.Lease = namespace, &v1alpha1.LeasePolicy{DurationSeconds: int32(leaseDuration / time.Second)}
	beat, err := heartbeat.New(heartbeat.Config{Client: client, Peer: peer, DisableStreams: true})
	framework.Must(t, err)

	ctx, stop := context.WithCancel(logr.NewContext(context.Background(), logr.Discard()))
	ended := make(chan error)
	go func() { ended <- beat.Run(ctx) }()
	t.Cleanup(func() {
		stop()
		if err := <-ended; errors.Is(err, heartbeat.ErrSuperseded) {
			t.Errorf("the peer %s ended: %v", plainName, err)
		}
	})
}

// awaitStreams waits until today's agents are on streams, and the other peers are not.
func (c *cluster) awaitStreams(t *testing.T) {
	t.Helper()
	for name, want := range map[string]bool{"web-0": true, "web-2": true, survivorName: true, releasedName: false, plainName: false} {
		framework.Eventually(t, fmt.Sprintf("%s to have a stream: %v", name, want), func() error {
			keys, err := c.replicas[0].LeaseKeys(t.Context(), c.store, name)
			if err == nil && (keys.Stream > 0) != want {
				err = fmt.Errorf("it has the lease keys %+v", keys)
			}
			return err
		})
	}
}

// watchLiving returns a check that the peers which a round leaves running have stayed Ready.
func (c *cluster) watchLiving(t *testing.T, r round, restarted *framework.Process) (check func()) {
	living := []string{survivorName, plainName}
	for i, backend := range c.backends {
		if c.agents[i] != restarted && (backend.Name != releasedName || !r.hidesTheLeader()) {
			living = append(living, backend.Name)
		}
	}
	return watchStaysReady(t, c.replicas[0], living...)
}
