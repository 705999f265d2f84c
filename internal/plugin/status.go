package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const formatJSON = "json"

type statusOptions struct {
	// name is empty for all bindings.
	name   string
	output string
}

func newStatusCommand(connect connector) *cobra.Command {
	var (
		options              statusOptions
		allNamespaces, watch bool
	)
	cmd := &cobra.Command{
		Use:   "status [BINDING]",
		Short: "Show bindings with their backends, and the server's replicas",
		Long: `Show each binding with its backends: their state, whether they get traffic and
why not, the verdict of the balancer's health check, open connections, the seconds
left on each lease, and the mix of versions.

Unless a binding is named, it ends with the server's replicas: which leads, etcd's
health, how many may be lost, and any that differ in their CAs or provider files.`,
		Example:           "  kubectl peering status db\n  kubectl peering status --all-namespaces\n  kubectl peering status db --watch -o json",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeBindings(connect),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				options.name = trimKind(args[0], "lbb", "lbbinding", "lbbindings")
			}
			if options.name != "" && allNamespaces {
				return errors.New("a binding cannot be found by name across all namespaces; use --namespace")
			}
			if options.output != "" && options.output != formatJSON {
				return fmt.Errorf("--output must be %s or unset, not %q", formatJSON, options.output)
			}
			e, err := connect()
			if err != nil {
				return err
			}
			if allNamespaces {
				e.namespace = metav1.NamespaceAll
			}
			if watch {
				return e.watch(cmd.Context(), options, terminalOf(e.out))
			}
			return e.status(cmd.Context(), options)
		},
	}
	cmd.Flags().BoolVarP(&allNamespaces, "all-namespaces", "A", false, "Show the bindings of every namespace.")
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "Read the status every second until interrupted, and show it whenever it changes.")
	cmd.Flags().StringVarP(&options.output, "output", "o", "", "Set to json for output that programs can read. With --watch, each change is one line.")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{formatJSON}, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

// trimKind accepts a name as "kubectl get -o name" prints it, or with a short kind.
func trimKind(arg string, kinds ...string) string {
	kind, name, found := strings.Cut(arg, "/")
	if found && name != "" && slices.Contains(kinds, strings.TrimSuffix(kind, "."+v1alpha1.GroupName)) {
		return name
	}
	return arg
}

func (e *env) status(ctx context.Context, options statusOptions) error {
	read, err := e.readStatus(ctx, options.name)
	if err != nil {
		return err
	}
	report, warnings := e.makeReport(ctx, read)
	for _, warning := range warnings {
		printLine(e.errOut, "%s", warning)
	}
	if options.output == formatJSON {
		err = report.writeJSON(e.out, "  ")
	} else {
		_, err = e.out.Write(report.text())
	}
	if err == nil && read.replicas.lacksQuorum() {
		return errNoQuorum
	}
	return err
}

// statusReading is all that status shows, except the leases.
type statusReading struct {
	views    []bindingView
	replicas *replicasReport
}

// readStatus reads the replicas unless a binding is named, and reads only them if etcd has no quorum.
func (e *env) readStatus(ctx context.Context, name string) (read statusReading, err error) {
	if name == "" {
		if read.replicas = e.readReplicas(ctx); read.replicas.lacksQuorum() {
			return read, nil
		}
	}
	read.views, err = e.readBindings(ctx, e.namespace, name)
	readLive(ctx, read.views, e.getLiveOnce)
	e.readProviders(ctx, read.views)
	return read, err
}

// makeReport reads the leases. It also returns what to tell the user on stderr.
func (e *env) makeReport(ctx context.Context, read statusReading) (_ statusReport, warnings []string) {
	views := read.views
	if len(views) == 0 && !read.replicas.lacksQuorum() {
		warnings = append(warnings, fmt.Sprintf("No bindings found in %s namespace.", cmp.Or(e.namespace, "any")))
	}
	leases, err := e.readLeases(ctx, views)
	if err != nil {
		warnings = append(warnings, fmt.Sprintf("Warning: the time left on some leases is unknown: %v", err))
	}
	if i := slices.IndexFunc(views, func(b bindingView) bool { return b.liveErr != nil }); i >= 0 {
		warnings = append(warnings, fmt.Sprintf("Warning: some verdicts and connections are unknown: %v", views[i].liveErr))
	}
	return newStatusReport(read, leases, time.Now()), warnings
}
