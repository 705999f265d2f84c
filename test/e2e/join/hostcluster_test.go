//go:build e2e

package join_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestJoinFollowsTheHostClustersRules(t *testing.T) {
	t.Parallel()
	// Without the cache, a right counts as soon as the host cluster has seen it.
	s := startAggregated(t, "--authorization-webhook-cache-unauthorized-ttl=0")
	s.HostCluster.StartControllerManager(t, "namespace", "garbagecollector", "resourcequota")
	t.Run("roles", func(t *testing.T) { checkRolesForJoining(t, s) })
	t.Run("quota and namespace deletion", func(t *testing.T) { checkNamespaceOfJoinedPeer(t, s) })
}

// awaitKubectl waits for a command to fail with these words, or to succeed if there are none.
func awaitKubectl(t *testing.T, user *framework.Client, line string, refusal ...string) {
	t.Helper()
	framework.Eventually(t, "kubectl "+line, func() error {
		_, err := user.TryKubectl(t, "", strings.Fields(line)...)
		if len(refusal) > 0 {
			return framework.HasText(fmt.Sprint(err), refusal...)
		}
		return err
	})
}

func checkRolesForJoining(t *testing.T, s *site) {
	s.Kubectl(t, "apply", "-f", filepath.Join(framework.Root(t), "artifacts", "default", "user-roles.yaml"))
	s.Apply(t, `
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: edge-inviter}
rules:
- {apiGroups: [peering.peer-apiserver.io], resources: [invitations], verbs: [create, patch]}
- {apiGroups: [peering.peer-apiserver.io], resources: [lbproviders], resourceNames: [edge], verbs: [invite]}
`)
	for _, grant := range []string{
		"rolebinding tenant --user tenant --clusterrole peer-apiserver:viewer",
		"rolebinding operator --user operator --clusterrole peer-apiserver:operator",
		"rolebinding operator --user operator --user network --clusterrole peer-apiserver:operator -n " + systemNamespace,
		"clusterrolebinding network --user network --clusterrole peer-apiserver:provider-admin",
		"clusterrolebinding inviter --user inviter --clusterrole edge-inviter",
		"clusterrolebinding security --user security --clusterrole peer-apiserver:revoker",
	} {
		s.Kubectl(t, strings.Fields("create "+grant)...)
	}
	for _, step := range []struct{ user, line, refusal string }{
		{"tenant", "get peering,lbproviders,credentials", ""},
		{"tenant", "get invitations", "Forbidden"},
		{"tenant", "peering invite peer", "forbidden"},
		{"operator", "peering invite peer", ""},
		{"operator", "peering invite peer -n kube-system", "forbidden"},
		{"operator", "peering invite balancer --provider edge", `needs the verb invite on the LBProvider "edge"`},
		{"operator", "peering revoke db-1", "forbidden"},
		{"network", "peering invite balancer --provider edge", ""},
		{"inviter", "peering invite balancer --provider edge", ""},
		{"inviter", "peering invite balancer --provider other", `needs the verb invite on the LBProvider "other"`},
		{"inviter", "peering invite peer", "needs the right to create and update peerendpoints"},
		{"security", "peering revoke db-1", ""},
	} {
		var refusal []string
		if step.refusal != "" {
			refusal = append(refusal, step.refusal)
		}
		awaitKubectl(t, s.HostCluster.User(t, step.user), step.line, refusal...)
	}

	t.Log("a server-side apply is no way around the check")
	_, err := s.HostCluster.User(t, "inviter").TryKubectl(t, fmt.Sprintf(
		`{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "Invitation", "metadata": {"name": "a"}, "spec": {"role": "peer", "secretHash": "%064d"}}`, 0),
		"apply", "--server-side", "--validate=false", "-f", "-")
	framework.Must(t, framework.HasText(fmt.Sprint(err), "needs the right to create and update peerendpoints"))
}

func checkNamespaceOfJoinedPeer(t *testing.T, s *site) {
	awaitKubectl(t, s.Client, "peering invite peer -n team", `namespaces "team" not found`)
	s.HostCluster.CreateNamespace(t, "team")
	s.join(t, s.Invite(t, "peer", "-n", "team", "--uses", "2"), "db-1", "db-2")

	s.Kubectl(t, "create", "quota", "invitations", "-n", "team", "--hard=count/invitations.peering.peer-apiserver.io=1")
	awaitKubectl(t, s.Client, "peering invite peer -n team", "exceeded quota")

	// Each of these waits until the object is gone.
	s.Kubectl(t, "delete", "credential", "db-2", "-n", "team", "--cascade=foreground")
	s.Kubectl(t, "delete", "namespace", "team")
	if left := s.Kubectl(t, "get", "invitations,credentials,peerendpoints", "-n", "team"); left != "" {
		t.Errorf("left in the namespace:\n%s", left)
	}
}
