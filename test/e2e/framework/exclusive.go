//go:build e2e

package framework

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// Exclusive waits for every other test that called it, in any package, and makes them
// wait until this one ends. It keeps tests that take all the CPU from those with a deadline.
func Exclusive(t testing.TB) {
	t.Helper()
	// Not in TMPDIR, since each package has its own.
	lock, err := os.OpenFile(filepath.Join(Root(t), "bin", ".e2e.lock"), os.O_RDONLY|os.O_CREATE, 0o600)
	Must(t, err)
	t.Cleanup(func() { _ = lock.Close() })
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	Must(t, err)
}
