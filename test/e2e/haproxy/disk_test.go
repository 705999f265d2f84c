//go:build e2e

package haproxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// mountSmallDisk covers a directory with a small file system, in the tests' own mount namespace.
func mountSmallDisk(t testing.TB, dir string) {
	t.Helper()
	framework.Must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
}

// fillDisk takes all free space, and like a runaway log goes on taking it until free is called.
func fillDisk(t *testing.T, dir string) (free func()) {
	t.Helper()
	file, err := os.Create(filepath.Join(dir, "filler"))
	framework.Must(t, err)
	fill := func(context.Context) {
		if _, err := file.Write(make([]byte, 1<<20)); !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("filling the disk gave error %v", err)
		}
	}
	fill(t.Context())
	ctx, stop := context.WithCancel(t.Context())
	var filling sync.WaitGroup
	filling.Go(func() { wait.UntilWithContext(ctx, fill, 20*time.Millisecond) })
	t.Cleanup(filling.Wait)
	return func() {
		stop()
		filling.Wait()
		framework.Must(t, errors.Join(file.Close(), os.Remove(file.Name())))
	}
}

func (s *server) awaitDegraded(t testing.TB, binding, text string) {
	t.Helper()
	framework.Eventually(t, "the status to tell of it", func() error {
		got := s.awaitCondition(t, binding, v1alpha1.ConditionDegraded, metav1.ConditionTrue)
		if !strings.Contains(got.Message, text) {
			return fmt.Errorf("it says %q, want %q in it", got.Message, text)
		}
		return nil
	})
}

func awaitClosed(t testing.TB, address string) {
	t.Helper()
	framework.Eventually(t, address+" to close", func() error {
		if framework.Dial(address) == nil {
			return errors.New("it still listens")
		}
		return nil
	})
}

func TestBalancerHostWorksWithAFullDisk(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"haproxy", "proxy"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			e := framework.NewBalancer(t, nil)
			mountSmallDisk(t, e.StateDir)
			framework.HAProxyIn(t, string(e.HAProxy))
			if kind == "haproxy" {
				mountSmallDisk(t, "/dev/shm")
			}
			s := startWithHost(t, kind, e)
			s.addPeer(t, "a", framework.Loopback)
			web, doomed := s.addBinding(t, "web"), s.addBinding(t, "doomed")
			termFile := filepath.Join(e.StateDir, "term")
			oldTerm, err := os.ReadFile(termFile)
			framework.Must(t, err)
			load := framework.StartHTTPLoad(t, 50, "http://"+e.At(web))

			free := fillDisk(t, e.StateDir)
			s.Restart(t)
			s.WaitReady(t)
			s.addPeer(t, "b", framework.Loopback)
			s.removePeer(t, "a")
			awaitReaches(t, e.At(web), "b")
			late := s.addBinding(t, "late")
			awaitReaches(t, e.At(late), "b")
			// Check this before the deletion, which may free enough room to save everything.
			s.awaitDegraded(t, "web", "no space left on device")
			s.Kubectl(t, "delete", "lbbinding", "doomed", "--timeout=100s")
			awaitClosed(t, e.At(doomed))
			s.awaitCondition(t, "web", v1alpha1.ConditionReady, metav1.ConditionTrue)
			load.StopClean(t)

			if kind == "haproxy" {
				// After a restart, peer-balancer and HAProxy use the files in memory, not the older ones on disk.
				s.Freeze(t)
				powerOff(t, e, web)
				e.Start(t)
				awaitReaches(t, e.At(late), "b")
				s.Resume(t)
			}

			free()
			s.awaitCondition(t, "web", v1alpha1.ConditionDegraded, metav1.ConditionFalse)
			framework.Eventually(t, "the term to be saved", func() error {
				if term, err := os.ReadFile(termFile); err != nil || slices.Equal(term, oldTerm) {
					return fmt.Errorf("it is %q, %w", term, err)
				}
				return nil
			})
			s.Kill(t)
			if kind == "haproxy" {
				framework.Eventually(t, "every file to be back on the disk", func() error { return onlyOnDisk(e) })
				powerOff(t, e, web)
			}
			e.Restart(t)
			awaitReaches(t, e.At(web), "b")
			awaitReaches(t, e.At(late), "b")
			if framework.Dial(e.At(doomed)) == nil {
				t.Error("the deleted balancer is back")
			}
		})
	}
}

// openOnSmallDisk also mounts over /dev/shm, so a test that calls it must not be parallel.
func openOnSmallDisk(t *testing.T) (*local, string) {
	t.Helper()
	dir := framework.TempDir(t)
	mountSmallDisk(t, dir)
	mountSmallDisk(t, "/dev/shm")
	l := &local{HAProxy: framework.HAProxyIn(t, dir)}
	l.open(t)
	return l, dir
}

func TestHAProxyStartsAfterARebootWithAFullDisk(t *testing.T) {
	l, dir := openOnSmallDisk(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))
	defer fillDisk(t, dir)()
	l.reload(t)

	framework.Must(t, errors.Join(l.Close(), l.Signal(syscall.SIGKILL)))
	awaitClosed(t, address)
	for _, file := range glob(t, "/dev/shm/*") {
		framework.Must(t, os.Remove(file))
	}
	l.open(t)
	awaitReaches(t, address, "a")
}

func TestSparesGiveWayOnAFullDisk(t *testing.T) {
	l, dir := openOnSmallDisk(t)
	request, _ := newRequest()
	for _, name := range []string{"a", "b", "c"} {
		l.ensure(t, request, startBackend(t, name))
	}
	if err := os.WriteFile(filepath.Join(dir, "filler"), make([]byte, 1<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk gave error %v", err)
	}

	// A start writes the files whole, without the room that patching added.
	framework.Must(t, l.Close())
	l.open(t)
	if status, err := l.Get(t.Context(), provider.Balancer{Ref: request.Ref}); err != nil || status.Degraded != "" {
		t.Errorf("Get = %+v, %v", status, err)
	}
}

func onlyOnDisk(e *framework.Balancer) error {
	if left, err := os.ReadDir("/dev/shm"); err != nil || len(left) > 0 {
		return fmt.Errorf("/dev/shm contains %v, %w", left, err)
	}
	return filepath.WalkDir(e.StateDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type() == fs.ModeSymlink {
			err = fmt.Errorf("%s is a link", path)
		}
		return err
	})
}

func TestHAProxyFollowsPeersOnAReadOnlyDisk(t *testing.T) {
	t.Parallel()
	dir := framework.TempDir(t)
	framework.Must(t, syscall.Mount(dir, dir, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	l := &local{HAProxy: framework.HAProxyIn(t, dir)}
	l.open(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))

	framework.Eventually(t, "the disk to turn read-only", func() error {
		return syscall.Mount("", dir, "", syscall.MS_REMOUNT|syscall.MS_BIND|syscall.MS_RDONLY, "")
	})
	// A reload cannot work, and its failure must not block changes of backends.
	other, _ := newRequest()
	if _, err := l.Ensure(t.Context(), other); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a new balancer gave error %v", err)
	}
	for _, name := range []string{"b", "c"} {
		l.ensure(t, request, startBackend(t, name))
		framework.Must(t, reaches(address, name))
	}
	if status, err := l.Get(t.Context(), provider.Balancer{Ref: request.Ref}); !strings.Contains(status.Degraded, "read-only file system") {
		t.Errorf("Get = %+v, %v", status, err)
	}
}
