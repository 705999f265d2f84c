//go:build e2e

package join_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestJoinSurvivesARestore(t *testing.T) {
	t.Parallel()
	s := startStandalone(t, 1, "--machine-certificate-lifetime=3s")
	server, printed := s.Replicas[0], s.Invite(t, "peer", "--uses=4")
	credentialOf := func(m *framework.Machine) (*v1alpha1.Credential, error) {
		return s.Peering.Credentials(namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
	}
	before := s.join(t, printed, "off", "rebuilt")
	off, replaced := before[0], before[1]
	backup := filepath.Join(framework.TempDir(t), "backup.tgz")
	_, err := framework.Run(framework.Command{Path: server.Path, Args: []string{"backup", "--data-dir=" + server.DataDir, backup}}, "")
	framework.Must(t, err)

	// One machine renews, and is then off. Its Credential in the backup is older than its certificate.
	inBackup, err := credentialOf(off)
	framework.Must(t, err)
	off.Await(t, "a renewal", func() error {
		credential, err := credentialOf(off)
		if err == nil && !inBackup.Status.ExpirationTime.Before(credential.Status.ExpirationTime) {
			err = fmt.Errorf("the certificate still ends at %v", credential.Status.ExpirationTime)
		}
		return err
	})
	off.Kill(t)
	offSince := time.Now()
	replaced.Kill(t)

	// The backup knows nothing of one machine, and has an earlier key for another. Their certificates outlast the restore.
	server.SetFlags("--machine-certificate-lifetime=1m")
	server.Restart(t)
	server.WaitReady(t)
	s.Kubectl(t, "delete", "credential/rebuilt", "peerendpoint/rebuilt")
	after := s.join(t, printed, "new", "rebuilt")
	keys := map[*framework.Machine]string{off: inBackup.Spec.KeyHash}
	for _, m := range after {
		credential, err := credentialOf(m)
		framework.Must(t, err)
		keys[m] = credential.Spec.KeyHash
	}

	server.Stop(t)
	_, err = framework.Run(framework.Command{Path: server.Path, Args: []string{"restore", "--data-dir=" + server.DataDir, backup}}, "")
	framework.Must(t, err)
	server.Start(t)
	server.WaitReady(t)
	s.AwaitReady(t, after[0])
	time.Sleep(time.Until(offSince.Add(3 * time.Second)))
	for m := range keys {
		// A machine renews soon after it starts. It has no token to fall back on.
		m.RemoveFlag("--join")
		m.Restart(t)
	}
	for m, key := range keys {
		m.Await(t, m.Name+" to have a Credential with its key and a new end", func() error {
			credential, err := credentialOf(m)
			if err == nil && (credential.Spec.KeyHash != key || time.Until(credential.Status.ExpirationTime.Time) < 3*time.Second) {
				err = fmt.Errorf("it has %+v", credential)
			}
			return err
		})
		s.AwaitReady(t, m)
	}
}

func TestJoinMendsACrashOfTheServerAtEachStep(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	relay := startEtcdRelay(t, strings.TrimPrefix(etcd.URLs()[0], "http://"))
	s := startSite(t, 1, framework.ServerOptions{Etcd: etcd, Flags: []string{"--etcd-servers=http://" + relay.Addr().String()}})
	server, store := s.Replicas[0], etcd.Client(t)

	for i, step := range []struct {
		name          string
		pending       int
		hasCredential bool
	}{
		{"use-taken", 1, false},
		{"credential-written", 1, true},
		{"use-settled", 0, true},
	} {
		printed := s.Invite(t, "peer")
		changes := store.Watch(t.Context(), "/peer-apiserver/"+v1alpha1.GroupName+"/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		<-changes
		relay.writesLeft.Store(int32(i + 1))
		m := newMachine(t, step.name).Run(t, printed)
		awaitJoinWrites(t, changes, i+1)
		server.Kill(t)
		m.Kill(t)
		relay.deaf.Store(false)
		server.Start(t)
		server.WaitReady(t)

		_, err := s.Peering.Credentials(namespace).Get(t.Context(), m.Name, metav1.GetOptions{})
		if status := s.invitationFor(t, printed).Status; status.Used != 1 || len(status.Pending) != step.pending || (err == nil) != step.hasCredential {
			t.Fatalf("the crash did not come after the step %s: the invitation has %+v, and reading the Credential gives %v", step.name, status, err)
		}
		s.AwaitReady(t, m.Run(t, printed))
		if status := s.invitationFor(t, printed).Status; status.Used != 1 || len(status.Pending) > 0 {
			t.Errorf("after a crash at the step %s, the invitation has %+v", step.name, status)
		}
		m.Stop(t)
	}
}

// awaitJoinWrites waits until etcd has stored that many Invitations and Credentials.
func awaitJoinWrites(t *testing.T, changes clientv3.WatchChan, count int) {
	t.Helper()
	for timeout := time.After(framework.Timeout); count > 0; {
		select {
		case response := <-changes:
			for _, event := range response.Events {
				if isJoinWrite(event.Kv.Value) {
					count--
				}
			}
		case <-timeout:
			t.Fatalf("%d writes of a join did not reach etcd", count)
		}
	}
}

// isJoinWrite looks for the kind in the header of an object in protobuf.
func isJoinWrite(data []byte) bool {
	return bytes.Contains(data, []byte("\x12\x0aInvitation")) || bytes.Contains(data, []byte("\x12\x0aCredential"))
}

// etcdRelay holds a server at a step of a join: after some writes, it passes on no more answers from etcd.
type etcdRelay struct {
	net.Listener
	writesLeft atomic.Int32
	deaf       atomic.Bool
}

func startEtcdRelay(t *testing.T, etcd string) *etcdRelay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	r := &etcdRelay{Listener: listener}
	go func() {
		for server, err := r.Accept(); err == nil; server, err = r.Accept() {
			go r.serve(server, etcd)
		}
	}()
	return r
}

func (r *etcdRelay) serve(server net.Conn, address string) {
	defer server.Close()
	etcd, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer etcd.Close()
	go copyIf(server, etcd, func([]byte) bool { return !r.deaf.Load() })
	copyIf(etcd, server, func(data []byte) bool {
		if isJoinWrite(data) && r.writesLeft.Add(-1) == 0 {
			r.deaf.Store(true)
		}
		return true
	})
}

func copyIf(to io.Writer, from io.Reader, passes func([]byte) bool) {
	buffer := make([]byte, 64<<10)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		if passes(buffer[:n]) {
			_, _ = to.Write(buffer[:n]) // A closed connection ends the other direction.
		}
	}
}

// Registering is admitted by the host cluster as usual, so only the certificate is expected.
func TestJoinGivesACertificateWhileTheHostClusterIsFrozen(t *testing.T) {
	t.Parallel()
	s := startAggregated(t)
	printed := s.Invite(t, "peer")
	s.HostCluster.Freeze(t)
	m := newMachine(t, "db-1").Run(t, printed)
	m.AwaitLog(t, `"Joined"`)
	s.HostCluster.Resume(t)
	s.AwaitReady(t, m)
}
