//go:build e2e

package fault

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func paddedPeer(name string, padding int) *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"padding": strings.Repeat("x", padding)}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{framework.Loopback}},
	}
}

// writer creates peers, and remembers which were acknowledged.
type writer struct {
	server  *framework.Server
	padding int
	next    atomic.Int32

	mu           sync.Mutex
	acknowledged []string
}

// writeUntilFailure runs four clients until each has failed. It calls midway once they are under way.
func (w *writer) writeUntilFailure(t *testing.T, midway func()) {
	t.Helper()
	const before, limit = 20, 5000
	var written atomic.Int32
	var clients sync.WaitGroup
	defer clients.Wait()
	for range 4 {
		clients.Go(func() {
			for written.Load() < limit {
				if w.write(t.Context()) != nil {
					return
				}
				written.Add(1)
			}
			t.Errorf("none of %d writes failed", limit)
		})
	}
	framework.Eventually(t, "some writes", func() error {
		if written.Load() < before {
			return errors.New("too few")
		}
		return nil
	})
	midway()
}

func (w *writer) write(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	peer := paddedPeer(fmt.Sprint("peer-", w.next.Add(1)), w.padding)
	if _, err := w.server.Peering.PeerEndpoints(namespace).Create(ctx, peer, metav1.CreateOptions{}); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.acknowledged = append(w.acknowledged, peer.Name)
	return nil
}

func (w *writer) checkAfterRestart(t *testing.T) {
	t.Helper()
	w.server.Start(t)
	w.server.WaitReady(t)
	peers, err := w.server.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{})
	framework.Must(t, err)
	lost := sets.New(w.acknowledged...)
	for _, peer := range peers.Items {
		lost.Delete(peer.Name)
	}
	if len(lost) > 0 {
		t.Errorf("of %d acknowledged writes, these were lost: %v", len(w.acknowledged), sets.List(lost))
	}
	framework.Must(t, w.write(t.Context()))
}

func TestFaultKillDuringWrites(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	w := &writer{server: server, padding: 100}
	const kills = 3
	for range kills {
		w.writeUntilFailure(t, func() { server.Kill(t) })
		w.checkAfterRestart(t)
	}
	server.Restart(t)
	server.WaitReady(t)
	if got := strings.Count(server.Log(), "did not shut down cleanly"); got != kills {
		t.Errorf("the log tells of %d crashes, want %d", got, kills)
	}
}

func TestFaultFullDisk(t *testing.T) {
	t.Parallel()
	// The disk must fit the two 64 MB WAL files that etcd preallocates. The mount is in the tests' own mount
	// namespace.
	disk := framework.TempDir(t)
	framework.Must(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=160m"))
	t.Cleanup(func() { _ = unix.Unmount(disk, unix.MNT_DETACH) })
	server := framework.StartServer(t, framework.ServerOptions{DataDir: filepath.Join(disk, "data")})
	wantReason := func(log string) {
		t.Helper()
		if code := server.Wait(t); code == 0 || !strings.Contains(strings.TrimPrefix(server.Log(), log), "no space left on device") {
			t.Fatalf("the server ended with code %d and did not say that the disk is full", code)
		}
	}

	ballast := filepath.Join(disk, "ballast")
	w := &writer{server: server, padding: 20 << 10}
	w.writeUntilFailure(t, func() {
		if err := os.WriteFile(ballast, make([]byte, 64<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("filling the disk: %v", err)
		}
	})
	wantReason("")
	log := server.Log()
	server.Start(t)
	wantReason(log)

	framework.Must(t, os.Remove(ballast))
	w.checkAfterRestart(t)
}
