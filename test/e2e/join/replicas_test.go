//go:build e2e

package join_test

import "testing"

func TestJoinAMachineKeepsAReplicaThatWasDownWhenItGotItsCertificate(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 2)
	staying, restarting := s.Replicas[0], s.Replicas[1]
	restarting.Stop(t)
	m := s.join(t, s.Invite(t, "peer"), "db-1")[0]
	restarting.Start(t)
	restarting.WaitReady(t)

	m.Stop(t)
	staying.Stop(t)
	m.Start(t)
	s.Client = restarting.Client
	s.AwaitReady(t, m)
}
