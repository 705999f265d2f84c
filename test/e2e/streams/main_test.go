//go:build e2e

// Package streams tests lease streams with the built programs.
package streams

import (
	"context"
	"flag"
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "5")
	framework.Main(m)
}

const namespace = "default"

// startAgent runs an agent on the shortest lease.
func startAgent(t *testing.T, name string, replicas ...*framework.Server) *framework.Process {
	t.Helper()
	return framework.StartBackend(t, name, framework.Loopback).StartAgent(t, "web", replicas, "--lease-duration=2s", "--probe=none")
}

func createPeer(t *testing.T, server *framework.Server, name string, leaseSeconds int32) {
	t.Helper()
	peer := framework.StartBackend(t, name, framework.Loopback).Peer("web")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: leaseSeconds}
	_, err := server.Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
}

// hasReason returns a peer, and an error unless its Ready condition has that reason.
func hasReason(ctx context.Context, via *framework.Server, name, reason string) (*v1alpha1.PeerEndpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	peer, err := via.Direct.Peering.PeerEndpoints(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready == nil || ready.Reason != reason {
		return peer, fmt.Errorf("%s has the conditions %+v", name, peer.Status.Conditions)
	}
	return peer, nil
}

func awaitReason(t *testing.T, via *framework.Server, name, reason string) (peer *v1alpha1.PeerEndpoint) {
	t.Helper()
	framework.Eventually(t, name+" to be "+reason, func() (err error) {
		peer, err = hasReason(t.Context(), via, name, reason)
		return err
	})
	return peer
}

// awaitStreams waits until the replicas have that many streams between them.
func awaitStreams(t *testing.T, want int, replicas ...*framework.Server) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint(want, " streams"), func() error {
		var got int
		for _, replica := range replicas {
			got += replica.Streams(t)
		}
		if got != want {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	})
}
