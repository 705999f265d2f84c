//go:build e2e

// Package framework runs real programs for the end-to-end tests: etcd,
// kube-apiserver, kubectl and this project's binaries.
//
// A test package calls Main from TestMain. Its tests then run in their own network and PID namespaces, so no
// packet leaves the machine and no process outlives them. Whatever this package starts is stopped when the
// calling test ends. If the test failed, the end of each process's log is printed after the package's results.
package framework

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The test binary runs as three processes: one outside the namespaces, one as their init process, and one that
// runs the tests. The environment variable stageVariable tells each its role.
const (
	stageVariable = "PEER_E2E_STAGE"
	stageInit     = "init"
	stageTests    = "tests"
)

// Main runs the tests in fresh namespaces with only lo up, and exits.
func Main(m *testing.M) {
	// Pin this goroutine to the main thread, so that no other goroutine can end that thread or move it to
	// another namespace. Pdeathsig fires when the forking thread ends, and /proc/self refers to the main
	// thread.
	runtime.LockOSThread()

	var code int
	var err error
	switch os.Getenv(stageVariable) {
	case stageTests:
		// A fuzz worker talks to "go test" on these descriptors. If a daemon such as HAProxy inherited
		// them and outlived the worker, "go test" would wait for ever.
		for _, descriptor := range []int{3, 4, 5} {
			unix.CloseOnExec(descriptor)
		}
		code = m.Run()
	case stageInit:
		code, err = runInit()
	default:
		code, err = runOutside()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		code = 1
	}
	os.Exit(code)
}

func runOutside() (int, error) {
	dir, err := os.MkdirTemp("", "e2e")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	defer showTails(dir)
	socket, err := serveTools(dir)
	if err != nil {
		return 0, err
	}

	cmd := reexec(stageInit)
	cmd.Env = append(cmd.Env, "TMPDIR="+dir, toolSocketVariable+"="+socket)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWNS,
		Pdeathsig:  unix.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("cannot make namespaces; run as root, or allow unprivileged user namespaces: %w", err)
	}
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, unix.SIGINT, unix.SIGTERM)
	go func() {
		<-interrupted
		_ = cmd.Process.Kill()
	}()
	var exit *exec.ExitError
	if err := cmd.Wait(); errors.As(err, &exit) {
		return max(exit.ExitCode(), 1), nil
	} else if err != nil {
		return 0, err
	}
	return 0, nil
}

// runInit is process 1. It reaps orphans, and when it returns the kernel kills
// everything else in the namespace.
func runInit() (int, error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return 0, fmt.Errorf("making mounts private: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return 0, fmt.Errorf("mounting /proc: %w", err)
	}
	if err := ip("link", "set", "lo", "up"); err != nil {
		return 0, err
	}
	tests := reexec(stageTests)
	if err := tests.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, err
		case pid == tests.Process.Pid && status.Signaled():
			return 0, fmt.Errorf("the tests ended by signal: %v", status.Signal())
		case pid == tests.Process.Pid:
			return status.ExitStatus(), nil
		}
	}
}

func reexec(stage string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), stageVariable+"="+stage)
	// Disable any HTTP proxy: it is unreachable from the namespace, but clients would still send requests to
	// it.
	cmd.Env = append(cmd.Env, "NO_PROXY=*", "no_proxy=*")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

// requireIsolation stops a test that would otherwise change the machine's own network.
func requireIsolation(t testing.TB) {
	t.Helper()
	if os.Getenv(stageVariable) != stageTests {
		t.Fatal("this package's TestMain must call framework.Main")
	}
}
