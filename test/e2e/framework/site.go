//go:build e2e

package framework

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Site is an installation that other machines can reach and join. Its Client is an administrator's, at the
// first replica or through the host cluster.
type Site struct {
	*Client
	Replicas []*Server
	// HostCluster is nil when standalone.
	HostCluster *KubeAPIServer
}

// StartSite starts replicas with the same options, each at an address of its own unless the options
// give one. It waits until each would put all of them into a token.
func StartSite(t testing.TB, replicas int, options ServerOptions) *Site {
	t.Helper()
	s := &Site{HostCluster: options.Kube}
	if replicas > 1 && options.Etcd == nil {
		options.Etcd = StartEtcd(t)
	}
	for range replicas {
		own := options
		if own.Address == "" && own.Host == nil {
			own.Address = NewAddress(t)
		}
		s.Replicas = append(s.Replicas, StartServer(t, own))
		options.Join = s.Replicas[0]
	}
	s.Client = s.Replicas[0].Client
	if replicas > 1 && !strings.Contains(strings.Join(options.Flags, " "), "--join-urls=") {
		for _, replica := range s.Replicas {
			replica.Await(t, "the replicas to know each other", func() error { return replica.ListsURLs(t, replicas) })
		}
	}
	return s
}

// ListsURLs checks how many URLs the replica would put into a token.
func (s *Server) ListsURLs(t testing.TB, want int) error {
	invitation, err := s.Direct.Peering.Invitations(metav1.NamespaceDefault).Create(t.Context(), &v1alpha1.Invitation{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "dry-run-"},
		Spec:       v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRolePeer, SecretHash: strings.Repeat("0", 64)},
	}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil && len(invitation.Status.ServerURLs) != want {
		err = fmt.Errorf("%s lists %q, want %d URLs", s.Name, invitation.Status.ServerURLs, want)
	}
	return err
}

// Invite runs "kubectl peering invite" with these arguments, and returns the line that it prints.
func (s *Site) Invite(t testing.TB, args ...string) string {
	t.Helper()
	return strings.TrimSpace(s.Kubectl(t, append([]string{"peering", "invite"}, args...)...))
}

// TokenIn returns the token in a command that Invite has printed.
func TokenIn(command string) string { return command[strings.LastIndex(command, " ")+1:] }

// AwaitReady waits until each machine's PeerEndpoint is Ready.
func (s *Site) AwaitReady(t testing.TB, machines ...*Machine) {
	t.Helper()
	for _, m := range machines {
		m.Await(t, m.Name+" to be Ready", func() error { return s.IsReady(t, m) })
	}
}

// IsReady returns nil if the machine's PeerEndpoint is Ready.
func (s *Site) IsReady(t testing.TB, m *Machine) error {
	peer, err := s.Peering.PeerEndpoints(m.Namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
	if err == nil && !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
		err = fmt.Errorf("%s has the conditions %+v", m.Name, peer.Status.Conditions)
	}
	return err
}

// AwaitCondition waits until a condition of a machine's PeerEndpoint has this status, and this text in its message.
func (s *Site) AwaitCondition(t testing.TB, m *Machine, kind string, status metav1.ConditionStatus, text string) {
	t.Helper()
	Eventually(t, "the condition "+kind+" of "+m.Name, func() error {
		peer, err := s.Peering.PeerEndpoints(m.Namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if got := meta.FindStatusCondition(peer.Status.Conditions, kind); got == nil || got.Status != status || !strings.Contains(got.Message, text) {
			return fmt.Errorf("it is %+v", got)
		}
		return nil
	})
}
