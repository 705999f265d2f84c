//go:build e2e

package framework

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	// tailLines is how much of each log a failed test shows.
	tailLines = 40
	tailsFile = "tails"
)

// keepTail saves the end of a log, to be printed after all tests have run. Printed in the test's own output, a
// dozen logs would bury the failure message.
func keepTail(t testing.TB, program, log string) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(log), "\n")
	file, err := os.OpenFile(filepath.Join(os.TempDir(), tailsFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	Must(t, err)
	defer func() { _ = file.Close() }()
	_, err = fmt.Fprintf(file, "\nEnd of the log of %s in %s:\n    %s\n", program, t.Name(), strings.Join(lines[max(0, len(lines)-tailLines):], "\n    "))
	Must(t, err)
}

// showTails prints what keepTail left in the tests' temporary directory, if anything.
func showTails(dir string) {
	tails, _ := os.ReadFile(filepath.Join(dir, tailsFile))
	_, _ = os.Stdout.Write(tails)
}
