//go:build e2e

package join_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const setUpBinding = `
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: db}
spec:
  provider: edge
  peerSelector: {matchLabels: {app: db}}
  ports: [{port: 5432, targetPort: http}]
`

func TestJoinSetsUpASiteWithThreeCommands(t *testing.T) {
	t.Parallel()
	t.Run("standalone", func(t *testing.T) {
		t.Parallel()
		setUpWithThreeCommands(t, startStandalone(t, 1))
	})
	t.Run("aggregated", func(t *testing.T) {
		t.Parallel()
		setUpWithThreeCommands(t, startAggregated(t))
	})
}

func setUpWithThreeCommands(t *testing.T, s *site) {
	hosts := s.join(t, s.Invite(t, "balancer", "--provider", "edge", "--uses", "2"), "lb-1", "lb-2")
	s.join(t, s.Invite(t, "peer", "--labels", "app=db", "--uses", "3"), "db-1", "db-2", "db-3")
	s.Apply(t, setUpBinding, "--warnings-as-errors")

	for _, host := range hosts {
		host.Await(t, "traffic through "+host.Name, func() error { return framework.Reaches(host.URL(5432), "db-1", "db-2", "db-3") })
	}
	framework.Eventually(t, "the status", func() error {
		return framework.HasText(s.Kubectl(t, "peering", "status"), "Hosts:     lb-1, lb-2\n", "3/3 ready", hosts[0].Host.Address+":5432", hosts[1].Host.Address+":5432")
	})
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "invitations", "-A"), " 2/2 ", " 3/3 "))
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "credentials", "-A"), "lb-1", "lb-2", "db-1", "db-2", "db-3"))
}

func TestJoinInviteWarnsOfURLsThatCannotWorkAndLogsNoSecret(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	command := server.KubectlCommand(t, "peering", "invite", "balancer", "--provider=edge")
	invite := framework.Start(t, command)
	if code := invite.Wait(t); code != 0 {
		t.Fatalf("invite exited with %d", code)
	}
	output := strings.TrimSpace(invite.Log())
	framework.Must(t, framework.HasText(output, "Warning: the token has a loopback URL", "--bind-address", "lbprovider/edge created", "\npeer-balancer --join pa1."))
	token, err := join.ParseToken(framework.TokenIn(output))
	framework.Must(t, err)
	if elsewhere := fmt.Sprint(server.Kubectl(t, "get", "invitations", "-A", "-o", "yaml", "--show-managed-fields"), server.Log()); strings.Count(output+elsewhere, token.Secret) != 1 {
		t.Errorf("the secret is not only in the token:\n%s\n%s", output, elsewhere)
	}
}
