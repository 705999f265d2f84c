//go:build e2e

package join_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// exitRefused is the agent's status after a final refusal.
const exitRefused = 77

func stateFile(m *framework.Machine) string { return filepath.Join(m.StateDir, "machine.json") }

func (s *site) recordOf(t *testing.T, m *framework.Machine) *v1alpha1.PeerEndpoint {
	t.Helper()
	peer, err := s.Peering.PeerEndpoints(m.Namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
	framework.Must(t, err)
	return peer
}

func (s *site) keyOf(t *testing.T, m *framework.Machine) string {
	t.Helper()
	return s.Kubectl(t, "get", "credential", m.Name, "-o", "jsonpath={.spec.keyHash}")
}

// awaitMore waits until the machine has logged a text so many more times.
func awaitMore(t *testing.T, m *framework.Machine, more int, text string) {
	t.Helper()
	want := strings.Count(m.Log(), text) + more
	m.Await(t, fmt.Sprintf("%s to log %q", m.Name, text), func() error {
		if got := strings.Count(m.Log(), text); got < want {
			return fmt.Errorf("it has %d times, want %d", got, want)
		}
		return nil
	})
}

func TestJoinRenewalUnderTrafficFailsNoRequest(t *testing.T) {
	t.Parallel()
	s := startAggregated(t, "--machine-certificate-lifetime=10s")
	host := s.join(t, s.Invite(t, "balancer", "--provider=edge"), "lb-1")[0]
	peer := s.join(t, s.Invite(t, "peer", "--labels=app=db"), "db-1")[0]
	s.Apply(t, setUpBinding)
	host.Await(t, "traffic", func() error { return framework.Reaches(host.URL(5432), peer.Name) })
	machines := []*framework.Machine{peer, host}
	before := []*v1alpha1.PeerEndpoint{s.recordOf(t, peer), s.recordOf(t, host)}

	load := framework.StartHTTPLoad(t, 50, host.URL(5432))
	awaitMore(t, peer, 1, "Renewed the certificate")
	s.HostCluster.Kill(t)
	// Four renewals take longer than any certificate from before lasts.
	awaitMore(t, peer, 4, "Renewed the certificate")
	awaitMore(t, host, 1, "Renewed the certificate")
	s.HostCluster.Start(t)
	s.HostCluster.WaitReady(t)
	load.StopClean(t)

	for i, m := range machines {
		s.AwaitReady(t, m)
		if lease := s.recordOf(t, m).Status.Lease; !lease.AcquireTime.Equal(before[i].Status.Lease.AcquireTime) || strings.Contains(m.Log(), "Heartbeat failed") {
			t.Errorf("the lease of %s went from %+v to %+v", m.Name, before[i].Status.Lease, lease)
		}
	}
}

func TestJoinAMachineThatWasOffPastItsCertificateComesBack(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 1, "--machine-certificate-lifetime=4s")
	printed := s.Invite(t, "peer", "--uses=2")
	// The first has only the flags that a user gives, and so the default state directory.
	stopped := newMachine(t, "DB_1")
	command := stopped.JoinCommand(t, printed)
	command.Args, command.Env = append(strings.Fields(printed)[1:], "--port", fmt.Sprint(framework.ServicePort)), []string{"XDG_STATE_HOME=" + stopped.StateDir}
	stopped.Process, stopped.Name, stopped.Namespace = framework.Start(t, command), "db-1", namespace
	suspended := newMachine(t, "db-2").Run(t, printed, "--lease-duration=4s")
	s.AwaitReady(t, stopped, suspended)

	stopped.Stop(t)
	suspended.Freeze(t)
	for _, m := range []*framework.Machine{stopped, suspended} {
		framework.Eventually(t, "the certificate and the lease to end", func() error {
			credential, err := s.Peering.Credentials(namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
			if err == nil && (time.Since(credential.Status.ExpirationTime.Time) < time.Second || s.IsReady(t, m) == nil) {
				err = errors.New("not yet")
			}
			return err
		})
	}
	stopped.Args = stopped.Args[2:] // no token
	stopped.Start(t)
	suspended.Resume(t)
	s.AwaitReady(t, stopped, suspended)
	stopped.AwaitLog(t, "Renewing the certificate before using it")
}

func TestJoinTellsOneInstallationFromAnother(t *testing.T) {
	t.Parallel()
	ours, other := startStandalone(t, 1), startStandalone(t, 1)
	printed := ours.Invite(t, "peer")
	token, err := join.ParseToken(framework.TokenIn(printed))
	framework.Must(t, err)

	t.Log("A wrong server never sees the secret.")
	token.ServerURLs = []string{other.Replicas[0].URL()}
	m := newMachine(t, "db-1").Run(t, "peer-agent --join "+token.Encode())
	if status := m.Wait(t); status != exitRefused {
		t.Errorf("the agent exited with %d", status)
	}
	m.AwaitLog(t, "wrong server", "the secret was not sent")
	if calls := other.Replicas[0].Metric(t, "peer_apiserver_joins_total"); calls != 0 {
		t.Errorf("the wrong server got %v calls", calls)
	}

	t.Log("A proxy that is down is named, and is no reason to give up.")
	proxy := framework.HostPort(ours.Replicas[0].Address, framework.FreePort())
	m.SetFlags("--join=" + framework.TokenIn(printed))
	m.Env = []string{"HTTPS_PROXY=http://" + proxy, "NO_PROXY=", "no_proxy="}
	m.Start(t)
	m.AwaitLog(t, "Cannot join yet; retrying", "through the proxy "+proxy)
	m.Env = nil
	m.Restart(t)
	ours.AwaitReady(t, m)

	t.Log("With a token for another installation, a machine stays where it is.")
	m.Stop(t)
	m.SetFlags("--join=" + framework.TokenIn(other.Invite(t, "peer")))
	m.Start(t)
	ours.AwaitReady(t, m)
	m.AwaitLog(t, "the token is for another installation", "to start afresh, stop peer-agent, delete "+stateFile(m))

	t.Log("The advice works.")
	m.Stop(t)
	framework.Must(t, os.Remove(stateFile(m)))
	m.Start(t)
	other.AwaitReady(t, m)
	if strings.Contains(m.Log(), token.Secret) {
		t.Error("the agent logged the secret")
	}
}

func TestJoinARevokedAgentSaysSoAndJoinsAgain(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 1)
	printed := s.Invite(t, "peer", "--uses=5")
	beside := newMachine(t, "db-1").Run(t, printed)

	wrapping := newMachine(t, "db-2")
	tokenFile, environment := framework.WriteFile(t, "token", "\ufeff"+framework.TokenIn(printed)+"\r\n"), filepath.Join(framework.TempDir(t), "environment")
	command := wrapping.JoinCommand(t, printed, "--join-file="+tokenFile)
	command.RemoveFlag("--join")
	command.Args = append(command.Args, "--", "sh", "-c", "env >"+environment+"; exec sleep 600")
	wrapping.Process, wrapping.Namespace = framework.Start(t, command), namespace
	s.AwaitReady(t, beside, wrapping)
	oldKeys := []string{s.keyOf(t, beside), s.keyOf(t, wrapping)}

	s.Kubectl(t, "peering", "revoke", beside.Name)
	s.Kubectl(t, "peering", "revoke", wrapping.Name)
	if status := beside.Wait(t); status != exitRefused {
		t.Errorf("the agent exited with %d", status)
	}
	beside.AwaitLog(t, "this machine was revoked", "kubectl peering invite")
	wrapping.AwaitLog(t, "this machine was revoked", "the command keeps running")
	if strings.Contains(beside.Log()+wrapping.Log(), "releasing the lease") {
		t.Error("a revoked agent spent time on releasing its lease")
	}

	fresh := framework.TokenIn(s.Invite(t, "peer", "--uses=2"))
	beside.SetFlags("--join=" + fresh)
	beside.Start(t)
	// The agent with a command needs no restart.
	framework.Must(t, os.WriteFile(tokenFile, []byte(fresh), 0o600))
	s.AwaitReady(t, beside, wrapping)
	if slices.Contains(oldKeys, s.keyOf(t, beside)) || slices.Contains(oldKeys, s.keyOf(t, wrapping)) {
		t.Error("a revoked key is in use again")
	}
	if seen, err := os.ReadFile(environment); err != nil || strings.Contains(string(seen), "pa1.") {
		t.Errorf("the command's environment: %v\n%s", err, seen)
	}
}

func TestJoinACloneReportsTheClashAndNothingFlaps(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 1)
	printed := s.Invite(t, "peer")
	first := s.join(t, printed, "db-1")[0]
	before := s.recordOf(t, first)

	clone := newMachine(t, "db-1")
	framework.Must(t, os.CopyFS(clone.StateDir, os.DirFS(first.StateDir)))
	clone.Run(t, printed).AwaitLog(t, "Name clash", "the machine at "+first.Host.Address)
	if now := s.recordOf(t, first); now.ResourceVersion != before.ResourceVersion {
		t.Errorf("the peer went from %+v to %+v", before, now)
	}

	s.Replicas[0].Restart(t)
	s.Replicas[0].WaitReady(t)
	first.Stop(t)
	first.Start(t)
	s.AwaitReady(t, first)
	framework.Consistently(t, 2*time.Second, "the first to keep its place", func() error {
		// Any other address would have raised the generation.
		if now := s.recordOf(t, first); now.Generation != before.Generation {
			return fmt.Errorf("the peer is at %v", now.Spec.Addresses)
		}
		return s.IsReady(t, first)
	})

	t.Log("Once the first has gone, the clone is only a machine whose address has changed.")
	first.Stop(t)
	s.AwaitReady(t, clone)
	if addresses := s.recordOf(t, clone).Spec.Addresses; !slices.Equal(addresses, []string{clone.Host.Address}) {
		t.Errorf("the peer is at %v", addresses)
	}
}

func TestJoinACrashOfTheAgentIsMendedByRunningItAgain(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 1)
	printed := s.Invite(t, "peer", "--uses=2")

	t.Log("It crashes while it writes its key, and then while it waits for the server.")
	m := newMachine(t, "db-1")
	framework.Must(t, os.WriteFile(filepath.Join(m.StateDir, ".machine.json.1.partial"), []byte(`{"vers`), 0o600))
	s.Replicas[0].Freeze(t)
	m.Run(t, printed)
	var keyOnly []byte
	m.Await(t, "the key to be stored", func() (err error) {
		keyOnly, err = os.ReadFile(stateFile(m))
		return err
	})
	m.Kill(t)
	s.Replicas[0].Resume(t)

	t.Log("It crashes after the server has answered, and the answer never reaches the disk.")
	m.Start(t)
	m.AwaitLog(t, "Joined")
	m.Kill(t)
	key := s.keyOf(t, m)
	framework.Must(t, os.WriteFile(stateFile(m), keyOnly, 0o600))
	m.Start(t)
	awaitMore(t, m, 1, "Holding the lease")
	if s.keyOf(t, m) != key {
		t.Error("the key has changed")
	}

	t.Log("Another is killed a little later at each start.")
	other := newMachine(t, "db-2").Run(t, printed)
	for delay := range 30 {
		time.Sleep(time.Duration(delay) * 3 * time.Millisecond)
		other.Kill(t)
		other.Start(t)
	}
	s.AwaitReady(t, m, other)
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "invitations"), " 2/2 "))
}
