//go:build e2e

// Package cluster tests standalone replicas that share their embedded etcd. Each runs on a machine of its own.
package cluster

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) { framework.Main(m) }

const namespace = "default"

func start(t *testing.T, replicas int, flags ...string) *framework.Site {
	t.Helper()
	return framework.StartCluster(t, replicas, framework.ServerOptions{Flags: flags})
}

func tryDeclare(ctx context.Context, at *framework.Server, name string, padding int) error {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	_, err := at.Peering.PeerEndpoints(namespace).Create(ctx, &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"padding": strings.Repeat("x", padding)}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{framework.Loopback}},
	}, metav1.CreateOptions{})
	return err
}

// declare writes a peer, which stands for the installation's data.
func declare(t *testing.T, at *framework.Server, name string) {
	t.Helper()
	framework.Must(t, tryDeclare(t.Context(), at, name, 0))
}

// expectPeers checks that every replica has these peers.
func expectPeers(t *testing.T, s *framework.Site, names ...string) {
	t.Helper()
	for _, replica := range s.Replicas {
		for _, name := range names {
			if _, err := replica.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{}); err != nil {
				t.Fatalf("at %s: %v", replica.Name, err)
			}
		}
	}
}

// expectExit waits until a server has failed, and checks its last words.
func expectExit(t *testing.T, server *framework.Server, parts ...string) {
	t.Helper()
	code, log := server.Wait(t), server.Log()
	if code != 1 || !strings.Contains(log, "Error: ") {
		t.Fatalf("%s ended with code %d", server.Name, code)
	}
	framework.Must(t, framework.HasText(log[strings.LastIndex(log, "\nError: ")+1:], parts...))
}

// expectRefusal checks that a call has failed with these words.
func expectRefusal(t *testing.T, err error, parts ...string) {
	t.Helper()
	framework.Must(t, framework.HasText(fmt.Sprint(err), parts...))
}

// runOn runs a subcommand of peer-apiserver on a replica's machine and data directory.
func runOn(server *framework.Server, args ...string) error {
	_, err := framework.Run(framework.Command{Path: server.Path, Host: server.Host, Args: append(args, "--data-dir="+server.DataDir)}, "")
	return err
}

// revoke removes a replica, through another.
func revoke(t *testing.T, s *framework.Site, replica *framework.Server) {
	t.Helper()
	s.Forget(replica)
	framework.Must(t, framework.HasText(s.Kubectl(t, "peering", "revoke", "--role", "replica", replica.Name), replica.Name+" is removed"))
}

// rejoin starts a stopped replica with a new token.
func rejoin(t *testing.T, s *framework.Site, replica *framework.Server) {
	t.Helper()
	replica.SetFlags("--join=" + framework.TokenIn(s.Invite(t, "replica")))
	replica.Start(t)
	s.Add(t, replica)
}

func awaitStatus(t *testing.T, client *framework.Client, parts ...string) {
	t.Helper()
	framework.Eventually(t, "the status", func() error {
		status, _ := client.TryKubectl(t, "", "peering", "status") // It fails without a quorum.
		return framework.HasText(status, parts...)
	})
}

// joinAgent starts an agent that joins, and waits until its peer is Ready.
func joinAgent(t *testing.T, s *framework.Site, name string, flags ...string) *framework.Machine {
	t.Helper()
	agent := framework.NewMachine(t, name, framework.NewHost(t)).Run(t, s.Invite(t, "peer"), append(flags, "--probe=none")...)
	s.AwaitReady(t, agent)
	return agent
}

// watchStaysReady returns a check that the machines have been Ready ever since this call.
func watchStaysReady(t *testing.T, s *framework.Site, machines ...*framework.Machine) (check func()) {
	t.Helper()
	readySince := func(m *framework.Machine) metav1.Time {
		t.Helper()
		s.AwaitReady(t, m)
		peer, err := s.Peering.PeerEndpoints(m.Namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
		framework.Must(t, err)
		return meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady).LastTransitionTime
	}
	var before []metav1.Time
	for _, m := range machines {
		before = append(before, readySince(m))
	}
	return func() {
		t.Helper()
		for i, m := range machines {
			if since := readySince(m); !since.Equal(&before[i]) {
				t.Errorf("%s lived throughout, but was not Ready for a time before %v", m.Name, since)
			}
		}
	}
}
