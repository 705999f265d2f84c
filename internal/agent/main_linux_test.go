package agent

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
)

const asAgent = "PEER_AGENT_UNDER_TEST"

// The test binary doubles as the agent, since signals and process groups need a real process.
func TestMain(m *testing.M) {
	if os.Getenv(asAgent) != "" {
		os.Exit(Main(os.Args[1:], os.Stdout, os.Stderr))
	}
	os.Exit(m.Run())
}

// agentProcess is a running agent whose server responds 503 to everything.
type agentProcess struct {
	*testing.T
	cmd    *exec.Cmd
	output *bufio.Reader
	log    bytes.Buffer
}

func startAgent(t *testing.T, args ...string) *agentProcess {
	t.Helper()
	// The tests may themselves have been started with signals ignored.
	return startAgentUnder(t, []string{"env", "--default-signal"}, args...)
}

// startAgentUnder starts the agent through a launcher, which must end by executing it.
func startAgentUnder(t *testing.T, launcher []string, args ...string) *agentProcess {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	kubeconfig := writeFile(t, "", kubeconfigText(startServer(t, http.StatusServiceUnavailable).URL, "a"))
	argv := slices.Concat(launcher, []string{os.Args[0], "--kubeconfig", kubeconfig, "--name=a", "--probe=none"}, args)
	r := &agentProcess{T: t, cmd: exec.CommandContext(ctx, argv[0], argv[1:]...)}
	// No terminal, whether or not the tests have one.
	r.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The race detector otherwise waits a second at each exit.
	r.cmd.Env = append(os.Environ(), asAgent+"=1", "GORACE=atexit_sleep_ms=0")
	r.cmd.Stderr = &r.log
	output, err := r.cmd.StdoutPipe()
	if err == nil {
		err = r.cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	r.output = bufio.NewReader(output)
	return r
}

func (r *agentProcess) expectLine(want string) {
	r.Helper()
	if line, err := r.output.ReadString('\n'); line != want+"\n" {
		r.Fatalf("the command wrote %q, %v; want %q", line, err, want)
	}
}

func (r *agentProcess) signal(signal syscall.Signal) {
	r.Helper()
	if err := r.cmd.Process.Signal(signal); err != nil {
		r.Fatal(err)
	}
}

// expectEnd reads the output to its end, which comes only when no process has it open.
func (r *agentProcess) expectEnd(status int, output string) {
	r.Helper()
	rest, _ := io.ReadAll(r.output)
	_ = r.cmd.Wait()
	if got := r.cmd.ProcessState.ExitCode(); got != status || string(rest) != output {
		r.Errorf("got status %d after %q, want %d after %q; the log:\n%s", got, rest, status, output, &r.log)
	}
}

// backgroundChild starts a child that prints a line if it is not killed.
const backgroundChild = "(sleep 20; echo survived) & "

func TestAgentExitsWithTheCommandsStatus(t *testing.T) {
	t.Parallel()
	startAgent(t, "--", "sh", "-c", backgroundChild+"exit 7").expectEnd(7, "")
	startAgent(t, "--", "sh", "-c", "kill -KILL $$").expectEnd(137, "")
	startAgent(t, "--", "./no-such-program").expectEnd(exitNotFound, "")
	startAgent(t, "--", writeFile(t, "", "not a program")).expectEnd(exitCannotRun, "")
}

func TestSignalsReachTheCommandWhileTheServerIsUnavailable(t *testing.T) {
	t.Parallel()
	r := startAgent(t, "--", "sh", "-c", `trap "echo reloaded" HUP; trap "exit 3" TERM; echo started; for i in $(seq 1000); do sleep 0.05; done`)
	r.expectLine("started")
	r.signal(syscall.SIGHUP)
	r.expectLine("reloaded")
	r.signal(syscall.SIGTERM)
	r.expectEnd(3, "")
}

func TestEverySignalThatCanBeCaughtReachesTheCommand(t *testing.T) {
	t.Parallel()
	forwarded := []syscall.Signal{
		syscall.SIGQUIT, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGWINCH,
		syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGABRT, syscall.SIGSEGV, syscall.SIGPWR, 35, lastRealTimeSignal,
	}
	var script string
	for _, number := range forwarded {
		script += fmt.Sprintf(`trap "echo %d" %[1]d; `, number)
	}
	r := startAgent(t, "--", "sh", "-c", script+"echo started; for i in $(seq 1000); do sleep 0.05; done")
	r.expectLine("started")
	for _, number := range forwarded {
		r.signal(number)
		r.expectLine(strconv.Itoa(int(number)))
	}
	r.signal(syscall.SIGTERM)
	r.expectEnd(143, "")
}

func TestCommandIsStoppedByTheSignalThatTheAgentGot(t *testing.T) {
	t.Parallel()
	r := startAgent(t, "--", "sh", "-c", `trap "exit 2" INT; trap "exit 15" TERM; `+backgroundChild+"echo started; wait")
	r.expectLine("started")
	r.signal(syscall.SIGINT)
	r.expectEnd(2, "")
}

func TestCommandInheritsIgnoredSignals(t *testing.T) {
	t.Parallel()
	r := startAgentUnder(t, []string{"sh", "-c", `trap "" HUP INT; exec "$@"`, "nohup"},
		"--", "sh", "-c", `kill -HUP $$; echo started; for i in $(seq 1000); do sleep 0.05; done`)
	r.expectLine("started")
	r.signal(syscall.SIGTERM)
	r.expectEnd(143, "")
}

func TestCommandGetsTheSocketsThatSystemdPasses(t *testing.T) {
	t.Parallel()
	startAgentUnder(t, []string{"sh", "-c", `LISTEN_PID=$$ exec "$@" 3>&1`, "systemd"},
		"--", "sh", "-c", `[ $LISTEN_PID = $$ ] && echo mine >&3`).expectEnd(0, "mine\n")
}

func TestCommandCanFeedSystemdsWatchdog(t *testing.T) {
	t.Parallel()
	startAgentUnder(t, []string{"sh", "-c", `WATCHDOG_PID=$$ LISTEN_PID=1 exec "$@"`, "systemd"},
		"--", "sh", "-c", `[ $WATCHDOG_PID = $$ ] && echo $LISTEN_PID`).expectEnd(0, "1\n")
}

func TestChildOfAWrapperScriptStopsInItsOwnTime(t *testing.T) {
	t.Parallel()
	r := startAgent(t, "--", "sh", "-c", `(trap "sleep 0.2; echo finished; exit" TERM; echo started; for i in $(seq 1000); do sleep 0.05; done) & wait`)
	r.expectLine("started")
	r.signal(syscall.SIGTERM)
	r.expectEnd(143, "finished\n")
}

func TestCommandThatIgnoresSIGTERMIsKilled(t *testing.T) {
	t.Parallel()
	r := startAgent(t, "--stop-timeout=50ms", "--", "sh", "-c", `trap "" TERM; echo started; `+backgroundChild+"wait")
	r.expectLine("started")
	r.signal(syscall.SIGTERM)
	r.expectEnd(137, "")
}

func TestNothingOutlivesAKilledAgent(t *testing.T) {
	t.Parallel()
	r := startAgent(t, "--", "sh", "-c", `trap "echo supervised" USR1; `+backgroundChild+"echo started; wait; wait")
	r.expectLine("started")
	// Wait for a forwarded signal, which shows that the guard has been told the process group.
	r.signal(syscall.SIGUSR1)
	r.expectLine("supervised")
	r.signal(syscall.SIGKILL)
	r.expectEnd(-1, "")
}

func TestUsageErrorsStartNoCommand(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"--version 16.4":     "--peer-version",
		"--version=16.4":     "--peer-version",
		"postgres":           "a command goes after --",
		"pa1.peer.a.b.c.d":   "pa1.peer.a.b.REDACTED.d",
		"--no-such-flag":     "see --help",
		"--weight=-1 -- env": "--weight",
	} {
		r := startAgent(t, strings.Fields(args)...)
		r.expectEnd(cli.ExitUsage, "")
		if !strings.Contains(r.log.String(), want) {
			t.Errorf("%s: got %q, want %q", args, &r.log, want)
		}
	}
}
