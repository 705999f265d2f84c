package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// programs runs the binaries of bin/ in a scratch directory.
type programs struct {
	dir     string
	started []*program
	ports   []int
}

type program struct {
	process *os.Process
	args    []string
	exited  chan struct{}
}

// command shows a command line and prepares it.
func (p *programs) command(args ...string) (*exec.Cmd, error) {
	fmt.Println("   $", strings.Join(args, " "))
	path, err := filepath.Abs(filepath.Join("bin", args[0]))
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("%w; run \"make demo\" at the top of the repository, on Linux", err)
	}
	cmd := exec.Command(path, args[1:]...)
	cmd.Dir = p.dir
	cmd.Env = append(os.Environ(), "KUBECONFIG="+p.kubeconfig())
	// Out of reach of Ctrl-C, so that stopAll can stop them in order.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd, nil
}

func (p *programs) kubeconfig() string { return filepath.Join(p.dir, "data", "admin.kubeconfig") }

// run runs a program to its end, and shows its output.
func (p *programs) run(args ...string) error {
	cmd, err := p.command(args...)
	if err != nil {
		return err
	}
	out, err := cmd.CombinedOutput()
	show(string(out))
	return err
}

func (p *programs) start(args ...string) (*program, error) {
	cmd, err := p.command(args...)
	if err != nil {
		return nil, err
	}
	log, err := os.CreateTemp(p.dir, args[0]+".*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	started := &program{process: cmd.Process, args: args, exited: make(chan struct{})}
	go func() {
		defer close(started.exited)
		_ = cmd.Wait() // the tour judges by what it sees
	}()
	p.started = append(p.started, started)
	return started, nil
}

// stop sends a signal, which fails only if the program has ended, and waits for the end.
func (p *program) stop(signal os.Signal) {
	_ = p.process.Signal(signal)
	select {
	case <-p.exited:
	case <-time.After(20 * time.Second):
		_ = p.process.Kill()
		<-p.exited
	}
}

func (p *programs) stopAll() {
	for _, started := range slices.Backward(p.started) {
		started.stop(syscall.SIGTERM)
	}
}

// freePort stays below the ephemeral range, so that a port is still free after a restart.
func (p *programs) freePort() (int, error) {
	for port := 18080; port < 19080; port++ {
		if slices.Contains(p.ports, port) {
			continue
		}
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			p.ports = append(p.ports, port)
			return port, listener.Close()
		}
	}
	return 0, errors.New("no port from 18080 to 19079 is free")
}

func show(text string) {
	for line := range strings.Lines(text) {
		fmt.Println(strings.TrimRight("   "+line, " \n"))
	}
}

// await repeats a check until it passes.
func await(ctx context.Context, what string, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", what, err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}
