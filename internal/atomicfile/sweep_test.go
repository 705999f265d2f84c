package atomicfile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
)

func TestSweepRemovesOnlyUnfinishedWrites(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "state.partial")
	if err := Write(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	// In the middle of a write, the directory is as a crash would leave it.
	_ = Stream(path, 0o600, func(io.Writer) error {
		before, _ := os.ReadDir(dir)
		err := Sweep(dir)
		if after, _ := os.ReadDir(dir); err != nil || len(before) != 2 || len(after) != 1 || after[0].Name() != filepath.Base(path) {
			t.Errorf("of %v it left %v (error: %v)", before, after, err)
		}
		return errors.New("crashed")
	})
}
