//go:build e2e

package framework

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// PeakMiB returns the most memory that the program has had resident.
func (p *Process) PeakMiB(t testing.TB) int {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	Must(t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, err = fmt.Sscan(peak, &kib)
	Must(t, err)
	return kib >> 10
}

// CPUTime returns the CPU time that the program has used. Unlike elapsed time, it does not depend on the
// machine's load.
func (p *Process) CPUTime(t testing.TB) time.Duration {
	t.Helper()
	// This is the ID of the process's CPU clock, computed as clock_getcpuclockid(3) does.
	clock := int32(^p.PID()<<3 | 2)
	var used unix.Timespec
	Must(t, unix.ClockGettime(clock, &used))
	return time.Duration(used.Nano())
}

// Descriptors counts the program's open files and sockets.
func (p *Process) Descriptors(t testing.TB) int {
	t.Helper()
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID()))
	Must(t, err)
	return len(open)
}
