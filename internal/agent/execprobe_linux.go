package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

const (
	// maxProbeOutput is how much of a command's output can become part of the reason.
	maxProbeOutput = 512
	// outputWait bounds the wait for output that a background child of the command holds open.
	outputWait = 100 * time.Millisecond
)

// execProbe implements --probe=exec. It is a shell command.
type execProbe string

// check runs the command. If that fails, the error has the start of its output.
func (command execProbe) check(ctx context.Context) error {
	var output firstBytes
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", string(command))
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, outputWait
	// Kill the whole group at the timeout, or each check of a hung service would leave a client behind.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	err := cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return nil
	}
	return fmt.Errorf("%w: %s", err, cmp.Or(strings.TrimSpace(string(output)), "no output"))
}

// firstBytes keeps the start of what is written to it, and discards the rest.
type firstBytes []byte

func (b *firstBytes) Write(data []byte) (int, error) {
	*b = append(*b, data[:min(len(data), maxProbeOutput-len(*b))]...)
	return len(data), nil
}
