//go:build e2e

package agent

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAgentAsProcessOneLeavesNoZombies(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	// kill -0 succeeds for a zombie. The second orphan has left the command's process group.
	command := f.agentCommand("a", "--name=a", "--probe=none", "--", "sh", "-c", `
		[ $PPID = 1 ] || exit 1
		for orphan in $(sleep 0.1 & echo $!; setsid sleep 0.1 & echo $!); do
			tries=0
			while kill -0 $orphan 2>/dev/null; do
				[ $((tries += 1)) -lt 300 ] || exit 2
				sleep 0.1
			done
		done
		exit 7`)
	command.Path, command.Args = "unshare", append([]string{"--pid", "--fork", "--mount-proc", command.Path}, command.Args...)
	if status := framework.Start(t, command).Wait(t); status != 7 {
		t.Errorf("the agent exited with status %d", status)
	}
}

func openTerminal(t *testing.T) (keyboard, terminal *os.File) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	framework.Must(t, err)
	t.Cleanup(func() { _ = keyboard.Close() })
	framework.Must(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)
	framework.Must(t, err)
	terminal, err = os.OpenFile("/dev/pts/"+strconv.Itoa(number), os.O_RDWR|unix.O_NOCTTY, 0)
	framework.Must(t, err)
	t.Cleanup(func() { _ = terminal.Close() })
	return keyboard, terminal
}

func isStopped(pid int, want bool) func() error {
	return func() error {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if err == nil && strings.Contains(string(status), "T (stopped)") != want {
			return fmt.Errorf("process %d has the status:\n%.100s", pid, status)
		}
		return err
	}
}

func TestJobControlActsOnTheAgentAndItsCommandTogether(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	address := framework.HostPort(framework.Loopback, framework.FreePort())
	command := f.agentCommand("a", "--name=a", "--probe=none", "--", f.webserver(), "a", address)
	keyboard, terminal := openTerminal(t)
	press := func(keys string) {
		_, err := keyboard.WriteString(keys)
		framework.Must(t, err)
	}
	// The shell reaches "read" only after it has seen the job stop.
	shell := exec.CommandContext(t.Context(), "env", append([]string{"--default-signal", "sh", "-mc", `"$@"; read line; fg`, "sh", command.Path}, command.Args...)...)
	shell.Stdin, shell.Stdout, shell.Stderr = terminal, terminal, terminal
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	framework.Must(t, shell.Start())
	t.Cleanup(func() { _ = shell.Wait() })
	f.expect("a", v1alpha1.ReasonReady)
	var pid int
	framework.Eventually(t, "the command", func() error {
		body, err := framework.Get(nil, "http://"+address+"/pid")
		if err == nil {
			pid, err = strconv.Atoi(body)
		}
		return err
	})

	press("\x1a") // Ctrl-Z
	framework.Eventually(t, "the command to stop", isStopped(pid, true))
	press("\n")
	framework.Eventually(t, "the command to continue", isStopped(pid, false))
	f.expect("a", v1alpha1.ReasonReady)
	press("\x03") // Ctrl-C
	f.expect("a", v1alpha1.ReasonReleased)
}
