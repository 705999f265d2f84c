// Package plugin implements kubectl-peering.
package plugin

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// completerName is the program that kubectl asks for the plug-in's completions. A
// link of that name to the plug-in itself is enough.
const completerName = "kubectl_complete-peering"

const fieldManager = "kubectl-peering"

// env is the client, namespace and output streams of a subcommand.
type env struct {
	client peeringclient.PeeringV1alpha1Interface
	// getLiveOnce is getLive without retries.
	getLiveOnce liveGetter
	// serverAddress is the host and port that the client talks to.
	serverAddress string
	namespace     string
	out           io.Writer
	errOut        io.Writer
}

// connector builds the env. Call it only after the flags have been parsed.
type connector func() (*env, error)

// Main runs the plug-in with a program's whole argument list, and returns its exit status.
func Main(ctx context.Context, argv []string, streams genericiooptions.IOStreams) int {
	args := argv[1:]
	if strings.TrimSuffix(filepath.Base(argv[0]), ".exe") == completerName {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	cmd := newCommand(streams)
	cmd.SetArgs(args)
	if err := cmd.ExecuteContext(ctx); err != nil {
		// Line by line, since cobra's suggestions take several.
		for line := range strings.SplitSeq(strings.TrimSpace("error: "+err.Error()), "\n") {
			printLine(streams.ErrOut, "%s", strings.ReplaceAll(line, "\t", "  "))
		}
		return 1
	}
	return 0
}

func newCommand(streams genericiooptions.IOStreams) *cobra.Command {
	flags := genericclioptions.NewConfigFlags(true)
	connect := func() (*env, error) {
		config, err := flags.ToRESTConfig()
		if err != nil {
			return nil, err
		}
		namespace, _, err := flags.ToRawKubeConfigLoader().Namespace()
		if err != nil {
			return nil, err
		}
		// status reads a lease for each peer and a view for each binding, and bounds its own concurrency.
		config.QPS = -1
		config.WarningHandler = warningPrinter{streams.ErrOut}
		httpproxy.NameInErrors(config)
		client, err := peeringclient.NewForConfig(config)
		if err != nil {
			return nil, err
		}
		return &env{
			client: client, getLiveOnce: liveWithoutRetries(client.RESTClient()), serverAddress: client.RESTClient().Get().URL().Host,
			namespace: namespace, out: streams.Out, errOut: streams.ErrOut,
		}, nil
	}

	cmd := &cobra.Command{
		Use:           "kubectl-peering",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl peering"},
		Short:         "Show load balancers with their backends, and invite, drain and revoke machines",
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	cmd.SetOut(streams.Out)
	cmd.SetErr(streams.ErrOut)
	flags.AddFlags(cmd.PersistentFlags())
	cmd.AddCommand(newStatusCommand(connect), newDrainCommand(connect), newUndrainCommand(connect), newInviteCommand(connect), newRevokeCommand(connect))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("context", completeContexts(flags.ToRawKubeConfigLoader)))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("namespace", completeNamespaces(connect)))
	return cmd
}

// warningPrinter shows the server's warnings as kubectl does.
type warningPrinter struct{ w io.Writer }

func (p warningPrinter) HandleWarningHeader(_ int, _, text string) {
	printLine(p.w, "Warning: %s", text)
}

// printLine prints one line that is safe for a terminal. It ignores a failed write, because a drain
// should finish even if the reader of its output has gone.
func printLine(w io.Writer, format string, args ...any) {
	_, _ = fmt.Fprintln(w, printable(fmt.Sprintf(format, args...)))
}

// printable escapes whatever could move a cursor, forge a line or a column, or
// reorder what is shown. Peers and providers write some of the text that we print.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return safe.String()
}
