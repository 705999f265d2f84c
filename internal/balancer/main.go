// Package balancer is peer-balancer: the proxy or haproxy provider, served over
// the remote protocol and kept on disk.
package balancer

import (
	"context"
	"fmt"
	"io"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

const exitFailure = 1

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
	flags := cli.NewFlagSet("peer-balancer", o.addFlags)
	showVersion := flags.Bool("version", false, "Print the version.")

	fail := func(status int, err error) int {
		_, _ = fmt.Fprintf(stderr, "peer-balancer: %v\n", err)
		return status
	}
	switch helped, err := cli.Parse(flags, args, usage, stdout); {
	case helped:
		return 0
	case err != nil:
		return fail(cli.ExitUsage, err)
	case flags.NArg() > 0:
		return fail(cli.ExitUsage, fmt.Errorf("unexpected argument %q; see --help", flags.Arg(0)))
	case *showVersion:
		_, _ = fmt.Fprintln(stdout, "peer-balancer version", version.String())
		return 0
	}
	config, err := o.config()
	if err != nil {
		return fail(cli.ExitUsage, err)
	}
	if err := run(ctx, config); err != nil {
		return fail(exitFailure, err)
	}
	return 0
}
