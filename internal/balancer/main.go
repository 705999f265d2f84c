// Package balancer is peer-balancer: the proxy or haproxy provider, served over
// the remote protocol and kept on disk.
package balancer

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

const (
	exitFailure = 1
	exitUsage   = 64
)

const usage = `peer-balancer runs load balancers on this host for a peer-apiserver's remote provider.
It serves them from its state directory while no server is in reach.

Usage:
  peer-balancer --bind-address IP [flags]

Example:
  peer-apiserver issue balancer lb1 --address 192.0.2.1 --output pki    # on the server
  peer-balancer --cert-dir pki --bind-address 192.0.2.1

Flags:
`

// Main runs until ctx ends, and returns the exit status.
func Main(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	defer klog.Flush()

	var o options
	flags := pflag.NewFlagSet("peer-balancer", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.SetOutput(io.Discard)
	o.addFlags(flags)
	logFlags := flag.NewFlagSet("", flag.ContinueOnError)
	klog.InitFlags(logFlags)
	flags.AddGoFlag(logFlags.Lookup("v"))
	showVersion := flags.Bool("version", false, "Print the version.")

	fail := func(status int, err error) int {
		_, _ = fmt.Fprintf(stderr, "peer-balancer: %v\n", err)
		return status
	}
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		_, _ = io.WriteString(stdout, usage+flags.FlagUsagesWrapped(110))
		return 0
	case err != nil:
		return fail(exitUsage, fmt.Errorf("%w; see --help", err))
	case flags.NArg() > 0:
		return fail(exitUsage, fmt.Errorf("unexpected argument %q; see --help", flags.Arg(0)))
	case *showVersion:
		_, _ = fmt.Fprintln(stdout, "peer-balancer version", version.String())
		return 0
	}
	config, err := o.config()
	if err != nil {
		return fail(exitUsage, err)
	}
	if err := run(ctx, config); err != nil {
		return fail(exitFailure, err)
	}
	return 0
}
