//go:build e2e

package framework

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// Timeout is how long Eventually waits. It allows for a very busy machine.
const Timeout = 2 * time.Minute

const pollInterval = 50 * time.Millisecond

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until check returns nil, or ends the test with its last error.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	Within(t, Timeout, what, check)
}

// Within is Eventually for behaviour that has a promised deadline.
func Within(t testing.TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(limit); ; time.Sleep(pollInterval) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", limit, what, err)
		}
	}
}

// Consistently ends the test if check fails at any poll during period.
func Consistently(t testing.TB, period time.Duration, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(period); time.Now().Before(deadline); time.Sleep(pollInterval) {
		if err := check(); err != nil {
			t.Fatalf("expected %s for %v: %v", what, period, err)
		}
	}
}

// HasText returns an error unless text contains all the parts.
func HasText(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from:\n%s", part, text)
		}
	}
	return nil
}

// TempDir is like t.TempDir, but its path is short enough for the length limit on unix socket paths.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// WriteFile writes a file in a new temporary directory and returns its path.
func WriteFile(t testing.TB, name, content string) string {
	t.Helper()
	file := filepath.Join(TempDir(t), name)
	Must(t, os.WriteFile(file, []byte(content), 0o600))
	return file
}
