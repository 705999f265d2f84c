//go:build unix

package join

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func TestANamedPipeIsReadOnlyOnce(t *testing.T) {
	f := newFixture(t)
	f.config.Flags = Flags{File: filepath.Join(t.TempDir(), "token")}
	must(t, syscall.Mkfifo(f.config.File, 0o600))
	go func() { _ = os.WriteFile(f.config.File, []byte(f.token.Encode()), 0o600) }()
	m, done := f.open(), make(chan error, 1)
	go func() { done <- f.runOnce(m) }()
	await(t, "the machine to join", func() bool { return len(done) > 0 })
	must(t, <-done)
}
