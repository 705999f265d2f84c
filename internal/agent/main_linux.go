package agent

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

// The agent's own exit statuses, which follow the shell's.
const (
	exitUsage      = 64 // Not 2, with which Go ends a program that crashes.
	exitCannotRun  = 126
	exitNotFound   = 127
	exitSignalBase = 128
)

const usage = `peer-agent makes a server a peer: it registers the server, checks it and holds its
lease. On SIGTERM it drains the server before it releases the lease.

With a command, the agent runs it, stops it after the drain, and exits with its
status. Without one, it runs beside the service.

Usage:
  peer-agent [flags] [-- command [argument...]]

Example:
  peer-agent --kubeconfig db-1.kubeconfig --labels app=db --port pg=5432 -- postgres

Flags:
`

// Main runs the agent, and returns its exit status.
func Main(args []string, stdout, stderr io.Writer) int {
	if len(args) == 1 && args[0] == guardArgument {
		return guard(os.Stdin)
	}
	defer klog.Flush()

	var o options
	flags := pflag.NewFlagSet("peer-agent", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.SetOutput(io.Discard)
	o.addFlags(flags)
	logFlags := flag.NewFlagSet("", flag.ContinueOnError)
	klog.InitFlags(logFlags)
	flags.AddGoFlag(logFlags.Lookup("v"))
	// A string, so that --version=16.4 can be answered with the flag that was meant.
	showVersion := flags.String("version", "", "Print the agent's own version.")
	flags.Lookup("version").NoOptDefVal = "true"

	fail := func(status int, err error) int {
		_, _ = fmt.Fprintf(stderr, "peer-agent: %v\n", err)
		return status
	}
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		_, _ = io.WriteString(stdout, usage+flags.FlagUsagesWrapped(110))
		return 0
	case err != nil:
		return fail(exitUsage, fmt.Errorf("%w; see --help", err))
	case *showVersion == "true" && len(args) == 1:
		_, _ = fmt.Fprintln(stdout, "peer-agent version", version.String())
		return 0
	case flags.Changed("version"):
		return fail(exitUsage, errors.New("--version stands alone and prints the agent's version; give the service's with --peer-version"))
	case flags.NArg() > 0 && flags.ArgsLenAtDash() != 0:
		return fail(exitUsage, fmt.Errorf("unexpected argument %q; a command goes after --", flags.Arg(0)))
	}
	config, err := o.config()
	if err != nil {
		return fail(exitUsage, err)
	}
	member, err := newMember(config)
	if err != nil {
		return fail(exitUsage, err)
	}

	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2)
	// Left alone, SIGPIPE would end the agent, and so the command, when a log reader goes away.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var command *process
	if flags.NArg() > 0 {
		command, err = startProcess(flags.Args(), member.setStopped)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return fail(exitNotFound, err)
		} else if err != nil {
			return fail(exitCannotRun, err)
		}
	}
	return supervise(context.Background(), member, command, signals)
}
