//go:build e2e

package join_test

import (
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func tokenOfCommand(t *testing.T, printed string) join.Token {
	t.Helper()
	token, err := join.ParseToken(framework.TokenIn(printed))
	framework.Must(t, err)
	return token
}

func agentCommandFor(token join.Token) string { return "peer-agent --join " + token.Encode() }

func (s *site) invitationFor(t *testing.T, printed string) *v1alpha1.Invitation {
	t.Helper()
	token := tokenOfCommand(t, printed)
	invitation, err := s.Peering.Invitations(token.Namespace).Get(t.Context(), token.Invitation, metav1.GetOptions{})
	framework.Must(t, err)
	return invitation
}

func TestJoinSaysWhatIsWrongWithATokenAndKeepsItsSecret(t *testing.T) {
	t.Parallel()
	auditLog, etcd := filepath.Join(framework.TempDir(t), "audit.log"), framework.StartEtcd(t)
	policy := framework.WriteFile(t, "policy.json", `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "RequestResponse"}]}`)
	s := startSite(t, 1, framework.ServerOptions{Etcd: etcd, Flags: []string{
		"--v=9", "--audit-policy-file=" + policy, "--audit-log-path=" + auditLog, "--machine-certificate-lifetime=6s",
	}})
	server, stranger := s.Replicas[0], startStandalone(t, 1).Replicas[0]
	expired, spent, forHosts := s.Invite(t, "peer", "--ttl=1s"), s.Invite(t, "peer"), s.Invite(t, "balancer", "--provider=edge")
	good := s.Invite(t, "peer", "--name-prefix=web-")
	joined := newMachine(t, "first").Run(t, spent, "--v=9")
	s.AwaitReady(t, joined)

	secret := tokenOfCommand(t, good).Secret
	wrongSecret, elsewhere, relabelled, misplaced := tokenOfCommand(t, good), tokenOfCommand(t, good), tokenOfCommand(t, forHosts), tokenOfCommand(t, good)
	wrongSecret.Secret, elsewhere.ServerURLs, relabelled.Role, misplaced.Invitation = join.NewSecret(), []string{stranger.URL()}, v1alpha1.CredentialRolePeer, secret
	time.Sleep(time.Until(s.invitationFor(t, expired).Status.ExpirationTime.Time))

	texts := map[string]string{}
	m := newMachine(t, "db-1")
	for name, tc := range map[string]struct{ command, want string }{
		"expired":                   {expired, "the token expired at"},
		"used up":                   {spent, "the token is used up"},
		"mistyped":                  {strings.Replace(good, secret, secret+"0", 1), "mistyped or cut short"},
		"for another role":          {"peer-agent --join " + framework.TokenIn(forHosts), "give it to peer-balancer"},
		"with its role changed":     {agentCommandFor(relabelled), "it is for peer-balancer"},
		"for other names":           {good, `only names that start with "web-"`},
		"for another server":        {agentCommandFor(elsewhere), "wrong server"},
		"with a wrong secret":       {agentCommandFor(wrongSecret), "does not know this token"},
		"with its secret misplaced": {agentCommandFor(misplaced), "does not know this token"},
	} {
		if code := m.Run(t, tc.command, "--v=9").Wait(t); code == 0 {
			t.Errorf("with a token %s, the agent exited with 0", name)
		}
		texts["the log of the agent with a token "+name] = m.Log()
		if err := framework.HasText(m.Log(), tc.want); err != nil {
			t.Errorf("with a token %s: %v", name, err)
		}
	}
	if calls := stranger.Metric(t, "peer_apiserver_joins_total"); calls != 0 {
		t.Errorf("the wrong server got %v requests to join", calls)
	}
	server.Await(t, "a renewal", func() error {
		if server.Metric(t, "peer_apiserver_certificate_renewals_total", `result="Granted"`) == 0 {
			return fmt.Errorf("%s has not renewed", joined.Name)
		}
		return nil
	})
	framework.Must(t, framework.HasText(server.Log(), `"A machine has joined"`, `reason="TokenUsedUp"`, `reason="UnknownToken"`))

	audit, err := os.ReadFile(auditLog)
	framework.Must(t, err)
	stored, err := etcd.Client(t).Get(t.Context(), "", clientv3.WithPrefix())
	framework.Must(t, err)
	var objects strings.Builder
	for _, kv := range stored.Kvs {
		objects.Write(append(kv.Key, kv.Value...))
	}
	texts["the audit log"], texts["etcd"], texts["the server's log"], texts["the joined agent's log"] = string(audit), objects.String(), server.Log(), joined.Log()
	// The hash shows that the search reaches the Invitations.
	framework.Must(t, framework.HasText(texts["the audit log"], join.HashSecret(secret)))
	framework.Must(t, framework.HasText(texts["etcd"], join.HashSecret(secret)))
	for _, printed := range []string{expired, spent, forHosts, good} {
		secret := tokenOfCommand(t, printed).Secret
		for where, text := range texts {
			for _, form := range []string{secret, hex.EncodeToString([]byte(secret)), base64.RawStdEncoding.EncodeToString([]byte(secret))} {
				if strings.Contains(text, form) {
					t.Errorf("%s has a secret", where)
				}
			}
		}
	}
}

func TestJoinGivesFiftyRacingMachinesTenUses(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 3)
	printed := s.Invite(t, "peer", "--uses=10")
	var machines []*framework.Machine
	for i := range 50 {
		machines = append(machines, newMachine(t, fmt.Sprint("racer-", i)))
	}
	// The agents start one by one, and all are waiting when the replicas resume.
	for _, replica := range s.Replicas {
		replica.Freeze(t)
	}
	for i, m := range machines {
		token := tokenOfCommand(t, printed)
		token.ServerURLs = []string{s.Replicas[i%len(s.Replicas)].URL()}
		m.Run(t, agentCommandFor(token))
	}
	for _, replica := range s.Replicas {
		replica.Resume(t)
	}

	winners := 0
	for _, m := range machines {
		framework.Eventually(t, m.Name+" to join or give up", func() error {
			if !m.Running() {
				return framework.HasText(m.Log(), "the token is used up")
			}
			return s.IsReady(t, m)
		})
		if m.Running() {
			winners++
		}
	}
	credentials, err := s.Peering.Credentials(namespace).List(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	if status := s.invitationFor(t, printed).Status; winners != 10 || len(credentials.Items) != 10 || status.Used != 10 || len(status.Pending) > 0 {
		t.Errorf("%d machines joined, with %d Credentials, %d uses and %v pending", winners, len(credentials.Items), status.Used, status.Pending)
	}
}
