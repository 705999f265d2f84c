// Package cli is what the programs' command lines have in common.
package cli

import (
	"errors"
	"flag"
	"fmt"
	"io"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
)

// ExitUsage is the exit status for a wrong command line. It is not 2, with which
// Go ends a program that crashes.
const ExitUsage = 64

// NewFlagSet returns the flags that add defines, in that order, and then klog's -v.
func NewFlagSet(name string, add func(*pflag.FlagSet)) *pflag.FlagSet {
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.SetOutput(io.Discard)
	add(flags)
	logFlags := flag.NewFlagSet("", flag.ContinueOnError)
	klog.InitFlags(logFlags)
	flags.AddGoFlag(logFlags.Lookup("v"))
	return flags
}

// Parse parses args. If they ask for help, it writes usage and the flags to stdout.
func Parse(flags *pflag.FlagSet, args []string, usage string, stdout io.Writer) (helped bool, err error) {
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		_, _ = io.WriteString(stdout, usage+flags.FlagUsagesWrapped(110))
		return true, nil
	case err != nil:
		return false, fmt.Errorf("%w; see --help", err)
	}
	return false, nil
}
