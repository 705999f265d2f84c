package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
)

// process is the supervised command and its descendants, which form a process group. Having its own
// group also keeps a terminal's Ctrl-C from reaching the command before the drain.
type process struct {
	pid         int
	guard       *exec.Cmd
	guardInput  io.Closer     // closing it makes the guard kill the group
	exited      chan struct{} // closed when the command itself has exited
	groupExited chan struct{} // closed when the agent has no child left in the group
	status      int           // valid after exited

	// These are for a shell's job control.
	hasTerminal bool
	suspending  atomic.Bool   // SIGTSTP has been forwarded
	suspended   chan struct{} // receives when that has stopped the command
}

// startProcess calls stopped whenever a signal stops or continues the command.
func startProcess(argv []string, stopped func(bool)) (*process, error) {
	guard := exec.Command("/proc/self/exe", guardArgument)
	guard.Args[0] = "peer-guard"
	guard.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	guardInput, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("starting the command's guard: %w", err)
	}

	cmd := newCommand(argv)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	// Pass stdin on only if it is not a terminal. The command's group is in the background, so
	// reading from the terminal would stop it with SIGTTIN.
	if _, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS); err != nil {
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}

	p := &process{guard: guard, guardInput: guardInput, exited: make(chan struct{}), groupExited: make(chan struct{})}
	p.hasTerminal, p.suspended = hasTerminal(), make(chan struct{}, 1)
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := cmd.Start(); err != nil {
			started <- err
			return
		}
		p.pid = cmd.Process.Pid
		started <- nil
		p.reap(stopped)
	}()
	if err := <-started; err != nil {
		p.stopGuard()
		return nil, err
	}
	if _, err := io.WriteString(guardInput, strconv.Itoa(p.pid)); err != nil {
		p.kill()
		return nil, fmt.Errorf("instructing the command's guard: %w", err)
	}
	klog.InfoS("Started the command", "command", argv[0], "pid", p.pid)
	return p, nil
}

func newCommand(argv []string) *exec.Cmd {
	// A service uses systemd's sockets and watchdog only if these variables contain its own PID.
	// That is known only after the fork, so a shell sets them and then execs the command.
	var assignments string
	for _, name := range []string{"LISTEN_PID", "WATCHDOG_PID"} {
		if os.Getenv(name) == strconv.Itoa(os.Getpid()) {
			assignments += name + "=$$ "
		}
	}
	if assignments == "" {
		return exec.Command(argv[0], argv[1:]...)
	}
	return exec.Command("/bin/sh", append([]string{"-c", assignments + `exec "$@"`, "peer-agent"}, argv...)...)
}

func hasTerminal() bool {
	terminal, err := os.OpenFile("/dev/tty", os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err == nil {
		_ = terminal.Close()
	}
	return err == nil
}

// reap waits for the command to exit, and then for the processes of its group that the agent has
// adopted.
func (p *process) reap(stopped func(bool)) {
	defer close(p.groupExited)
	for !p.hasExited() {
		var status unix.WaitStatus
		_, err := unix.Wait4(p.pid, &status, unix.WUNTRACED|unix.WCONTINUED, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			klog.ErrorS(err, "Lost track of the command")
			p.exit(exitCannotRun)
		case status.Exited():
			p.exit(status.ExitStatus())
		case status.Signaled():
			p.exit(exitSignalBase + int(status.Signal()))
		default:
			klog.InfoS("A signal has stopped or continued the command", "stopped", status.Stopped())
			stopped(status.Stopped())
			if status.Stopped() && p.suspending.Swap(false) {
				select {
				case p.suspended <- struct{}{}:
				default:
				}
			}
		}
	}
	for {
		if _, err := unix.Wait4(-p.pid, nil, 0, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

func (p *process) exit(status int) {
	p.status = status
	close(p.exited)
}

func (p *process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// signal sends a signal to the command, but not to its group. Errors of kill are ignored throughout
// this file: they mean that the process is gone or may not be signalled, and nothing can be done
// about either.
func (p *process) signal(number syscall.Signal) { _ = unix.Kill(p.pid, number) }

// forward passes on a signal that the agent has received. Most go to the command and not to its
// group. For example, the SIGTTIN that tells a master process to add a worker would suspend the
// workers.
func (p *process) forward(number syscall.Signal) {
	if p.hasTerminal && (number == unix.SIGTSTP || number == unix.SIGCONT) {
		// Ctrl-Z and fg act on a whole job.
		p.suspending.Store(number == unix.SIGTSTP)
		_ = unix.Kill(-p.pid, number)
		return
	}
	p.signal(number)
}

// terminate asks the group to stop, and waits until it has.
func (p *process) terminate(number syscall.Signal) {
	// If the command is a wrapper script, it exits at once. Become a subreaper, to adopt its
	// children and wait for them. Doing so any earlier would mean reaping every daemon that the
	// command orphans.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		klog.ErrorS(err, "Cannot wait for the command's children")
	}
	_ = unix.Kill(-p.pid, number)
	_ = unix.Kill(-p.pid, unix.SIGCONT)
	if number != unix.SIGTERM {
		// A script's background jobs ignore SIGINT, so follow it with SIGTERM.
		<-p.exited
		_ = unix.Kill(-p.pid, unix.SIGTERM)
	}
	<-p.groupExited
}

// kill ends whatever is left of the group.
func (p *process) kill() {
	_ = unix.Kill(-p.pid, unix.SIGKILL)
	if !p.hasExited() {
		p.signal(unix.SIGKILL) // it may have left its group
	}
	<-p.exited
	p.stopGuard()
}

func (p *process) stopGuard() {
	_ = p.guard.Process.Kill()
	_ = p.guard.Wait() // The error says only that it was killed.
	_ = p.guardInput.Close()
}

const guardArgument = "--guard-process-group"

// guard runs as a second process, and kills the command's group if the agent dies without warning.
// Pdeathsig alone would miss the command's children, and is cleared when the command changes its
// user. input is a pipe on which the agent writes the group's ID. It reaches EOF when the agent
// dies.
func guard(input io.Reader) int {
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	text, _ := io.ReadAll(io.LimitReader(input, 32)) // an error, too, means that the agent is gone
	group, err := strconv.Atoi(string(text))
	// kill(2) takes -1 to mean every process, and 0 to mean the caller's own group.
	if err != nil || group <= 1 {
		return cli.ExitUsage
	}
	_ = unix.Kill(-group, unix.SIGKILL)
	return 0
}
