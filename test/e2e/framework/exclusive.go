//go:build e2e

package framework

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// Exclusive takes a lock that is shared by all test packages, and keeps it until the test ends. Tests that use
// all the CPU call it, and so do tests with a tight deadline, so that they never run together.
func Exclusive(t testing.TB) {
	t.Helper()
	// The lock file cannot be in TMPDIR, because each package has its own TMPDIR.
	lock, err := os.OpenFile(filepath.Join(Root(t), "bin", ".e2e.lock"), os.O_RDONLY|os.O_CREATE, 0o600)
	Must(t, err)
	t.Cleanup(func() { _ = lock.Close() })
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	Must(t, err)
}
