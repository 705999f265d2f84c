package command

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// The values of --format.
const (
	formatKubeconfig = "kubeconfig"
	formatPEM        = "pem"
)

func (i *issuer) viewer() *cobra.Command {
	var format string
	command := &cobra.Command{
		Use:   "viewer NAME",
		Short: "Write a credential that may read peers, bindings, Events and /metrics on a standalone server",
		Example: `  peer-apiserver issue viewer alice --output alice.kubeconfig
  peer-apiserver issue viewer prometheus --format pem --output prometheus/`,
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if err := i.requireStandalone("a viewer"); err != nil {
				return err
			}
			subject := pki.Subject{Name: args[0], Client: true}
			switch format {
			case formatKubeconfig:
				return i.writeKubeconfig(command.OutOrStdout(), pki.Viewer, subject, "")
			case formatPEM:
				return i.writeViewerFiles(subject)
			}
			return fmt.Errorf("--format is %q, and must be %s or %s", format, formatKubeconfig, formatPEM)
		},
	}
	i.addKubeconfigFlags(command)
	command.Flags().StringVar(&format, "format", formatKubeconfig, "What to write: kubeconfig, or pem for the files tls.crt, tls.key and ca.crt, which Prometheus takes.")
	command.Flags().Lookup("output").Usage += " With --format pem, the directory to write the files to."
	return command
}

func (i *issuer) writeViewerFiles(subject pki.Subject) error {
	if i.server != "" {
		return errors.New("--server is only for a kubeconfig: the files of --format pem have no URL")
	}
	if err := checkDirectory("--output", i.output); err != nil {
		return err
	}
	pair, err := i.issue(pki.Viewer, subject)
	if err != nil {
		return err
	}
	access, err := i.access()
	if err != nil {
		return err
	}
	return i.writeFiles(pair, access.CA)
}
