package haproxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// loadTimeout bounds a check, a start and a reload, each of which takes well under a second.
	loadTimeout = 30 * time.Second
	loadPoll    = 5 * time.Millisecond
)

// process is the HAProxy of a state directory, whoever started it.
type process struct {
	binary          string
	dir             *directory
	master, runtime socket
	// lastListed is the master's latest list, for when it does not answer.
	lastListed atomic.Pointer[processes]
}

// lockAliveFile returns the locked file that a new HAProxy must inherit, or nil if one is
// running. The lock lasts until the last of HAProxy's processes has ended. It is the sign of
// life because a process ID can be reused after a reboot, and a socket is silent during a reload.
func (p *process) lockAliveFile() (*os.File, error) {
	file, err := os.OpenFile(p.dir.path(aliveFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return nil, file.Close()
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (p *process) running() (bool, error) {
	file, err := p.lockAliveFile()
	if file == nil {
		return err == nil, err
	}
	// Closing alone would leave the lock with any child that is being forked just now.
	if err := errors.Join(syscall.Flock(int(file.Fd()), syscall.LOCK_UN), file.Close()); err != nil {
		return false, err
	}
	// Someone may have removed the lock file, or started HAProxy by hand.
	_, err = p.list()
	return err == nil, nil
}

func (p *process) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, p.binary, args...)
	cmd.Dir = p.dir.root
	// Its own session keeps signals for our process group, such as Ctrl-C, from reaching HAProxy.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

func combinedOutput(cmd *exec.Cmd) ([]byte, error) {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	err := runWithoutNetworkCapabilities(cmd)
	return output.Bytes(), err
}

// errRejected marks a configuration that HAProxy read and found wrong.
var errRejected = errors.New("HAProxy rejects the configuration")

// validate has HAProxy read a configuration without acting on it.
func (p *process) validate(ctx context.Context, all balancers) error {
	if err := p.dir.writeConfig(candidateFile, all); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	cmd := p.command(ctx, "-c", "-f", candidateFile)
	output, err := combinedOutput(cmd)
	switch cmd.ProcessState.ExitCode() {
	case 0, 2: // 2 means valid, with no listener.
		return nil
	case 1:
		return fmt.Errorf("%w: %s", errRejected, alerts(output))
	}
	return fmt.Errorf("check HAProxy's configuration: %w", err)
}

// alerts picks the reasons for a failure out of HAProxy's output.
func alerts(output []byte) string {
	var reasons []string
	for line := range strings.Lines(string(output)) {
		if strings.HasPrefix(line, "[ALERT]") {
			_, reason, _ := strings.Cut(line, " : ")
			reasons = append(reasons, strings.TrimSpace(reason))
		}
	}
	return fmt.Sprintf("%.512s", strings.Join(reasons, " "))
}

// start runs HAProxy as a daemon, and waits until it serves.
func (p *process) start(ctx context.Context) error {
	alive, err := p.lockAliveFile()
	if alive == nil {
		return cmp.Or(err, errors.New("HAProxy is running already"))
	}
	defer alive.Close()
	// The output goes to a file, since a pipe would tie the daemon to this process.
	log, err := os.OpenFile(p.dir.path(startLogFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()

	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	cmd := p.command(ctx, "-W", "-D", "-f", configFile, "-p", pidFile, "-S", "unix@"+masterSocket+",mode,600")
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = log, log, []*os.File{alive}
	if err := runWithoutNetworkCapabilities(cmd); err != nil {
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("start HAProxy: %w: %s", err, alerts(output))
	}
	_, err = p.await(ctx, func(procs processes) bool { return procs.worker != 0 })
	return err
}

// reload makes HAProxy load its file, and waits until only the new worker accepts connections.
func (p *process) reload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	before, err := p.await(ctx, func(processes) bool { return true })
	if err != nil {
		return err
	}
	// A reload cannot be called off, so wait for it even during a shutdown. The caller
	// would otherwise take it to have failed, and replace the health file before it is read.
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), loadTimeout)
	defer cancel()
	// Before 2.7 the reply tells nothing: the master drops the connection whether or not it succeeds.
	_, _ = p.master.ask("reload")
	after, err := p.await(ctx, func(procs processes) bool {
		// From 3.1 a new worker is listed before it has read the file, and may yet fail.
		return procs.reloads > before.reloads && (procs.worker == before.worker || procs.worker == 0 || p.serving() == procs.worker)
	})
	if err != nil {
		return err
	}
	if after.worker == before.worker || after.worker == 0 {
		return errors.New("HAProxy failed to reload, and keeps its last configuration")
	}
	_, err = p.await(ctx, func(procs processes) bool {
		if !slices.Contains(procs.old, before.worker) {
			return true
		}
		info, err := p.askWorker(before.worker, "show info")
		return err == nil && infoField(info, "Stopping") == "1"
	})
	return err
}

// await polls the master, which does not answer while it reloads.
func (p *process) await(ctx context.Context, done func(processes) bool) (processes, error) {
	var procs processes
	var last error
	err := wait.PollUntilContextCancel(ctx, loadPoll, true, func(context.Context) (bool, error) {
		if procs, last = p.processes(); last == nil {
			return done(procs), nil
		}
		return false, nil
	})
	if err != nil {
		return processes{}, fmt.Errorf("wait for HAProxy: %w", cmp.Or(last, err))
	}
	return procs, nil
}
