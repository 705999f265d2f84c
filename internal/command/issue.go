package command

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func newIssue() *cobra.Command {
	i := &issuer{}
	command := &cobra.Command{
		Use:   "issue",
		Short: "Issue credentials for an admin, a viewer, a peer or a balancer host",
		Long: `Issue credentials from the certificate authorities in a data directory. The server may be running or not.
Nothing renews them. A peer or balancer host that joins with "kubectl peering invite" needs none.`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	addDataDir(command.PersistentFlags(), &i.dataDir)
	command.PersistentFlags().DurationVar(&i.lifetime, "lifetime", 365*24*time.Hour, "How long the certificate is good for. \"kubectl peering revoke\" ends it sooner.")
	command.AddCommand(i.admin(), i.viewer(), i.peer(), i.balancer())
	return command
}

func (i *issuer) addKubeconfigFlags(command *cobra.Command) {
	command.Flags().StringVarP(&i.output, "output", "o", "", "File to write the kubeconfig to. Unset means standard output.")
	command.Flags().StringVar(&i.server, "server", "", "URL at which the kubeconfig's user reaches the server. Unset means the address that it last listened on.")
	command.Flags().StringVar(&i.serverCA, "certificate-authority", "",
		"File with the CA that verifies the server. Give it if the server has a --tls-cert-file, or the kubeconfig trusts only the certificates now in that file.")
}

func (i *issuer) admin() *cobra.Command {
	command := &cobra.Command{
		Use:   "admin NAME",
		Short: "Write a kubeconfig that may do anything on a standalone server",
		Args:  cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if err := i.requireStandalone("an admin"); err != nil {
				return err
			}
			return i.writeKubeconfig(command.OutOrStdout(), pki.Admin, pki.Subject{Name: args[0], Client: true}, "")
		},
	}
	i.addKubeconfigFlags(command)
	return command
}

func (i *issuer) peer() *cobra.Command {
	var namespace string
	var labelPairs, addresses []string
	command := &cobra.Command{
		Use:     "peer NAME",
		Short:   "Write a kubeconfig that may read, register and renew one PeerEndpoint",
		Example: "  peer-apiserver issue peer db-1 --labels app=db --address 192.0.2.11 --output db-1.kubeconfig",
		Args:    cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			peer, err := parsePeer(namespace, args[0], labelPairs, addresses)
			if err != nil {
				return err
			}
			return i.writeKubeconfig(command.OutOrStdout(), pki.PeerRole, peer.Subject(), namespace)
		},
	}
	i.addKubeconfigFlags(command)
	command.Flags().StringVarP(&namespace, "namespace", "n", metav1.NamespaceDefault, "Namespace of the PeerEndpoint.")
	command.Flags().StringSliceVar(&labelPairs, "labels", nil, "The labels that the peer has, as KEY=VALUE,KEY=VALUE. It cannot choose others.")
	command.Flags().StringSliceVar(&addresses, "address", nil, "The only IPs that the peer may register. Unset allows any.")
	return command
}

func parsePeer(namespace, name string, labelPairs, addresses []string) (pki.Peer, error) {
	peer := pki.Peer{Namespace: namespace, Name: name}
	var errs []error
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		errs = append(errs, fmt.Errorf("the name %q: %s", name, strings.Join(problems, "; ")))
	}
	if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
		errs = append(errs, fmt.Errorf("--namespace %q: %s", namespace, strings.Join(problems, "; ")))
	}
	var err error
	if peer.Labels, err = cli.ParseLabels(labelPairs); err != nil {
		errs = append(errs, fmt.Errorf("--labels: %w", err))
	} else if problems := metavalidation.ValidateLabels(peer.Labels, field.NewPath("--labels")); len(problems) > 0 {
		errs = append(errs, problems.ToAggregate())
	} else if peer.Labels.Has(v1alpha1.LabelRole) {
		errs = append(errs, fmt.Errorf("--labels: only the server may set %s", v1alpha1.LabelRole))
	}
	for _, text := range addresses {
		address, err := netip.ParseAddr(text)
		if err != nil || address.Zone() != "" {
			errs = append(errs, fmt.Errorf("--address: %q is not an IP address", text))
		}
		peer.Addresses = append(peer.Addresses, address.Unmap())
	}
	return peer, errors.Join(errs...)
}

func (i *issuer) balancer() *cobra.Command {
	var hosts []string
	command := &cobra.Command{
		Use:     "balancer NAME",
		Short:   "Write tls.crt, tls.key and ca.crt for peer-balancer",
		Example: "  peer-apiserver issue balancer lb1 --address 192.0.2.21 --output lb1/",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			if err := checkDirectory("--output", i.output); err != nil {
				return err
			}
			if len(hosts) == 0 {
				hosts = args
			}
			for _, host := range hosts {
				if err := options.ValidateHost(host); err != nil {
					return fmt.Errorf("--address: %w", err)
				}
			}
			pair, err := i.issue(pki.Balancer, pki.Subject{Name: args[0], Hosts: hosts})
			if err != nil {
				return err
			}
			replicas, err := pki.CertificatesIn(pki.CertPath(datadir.PKI(i.dataDir), pki.Replica))
			if err != nil {
				return err
			}
			return i.writeFiles(pair, replicas)
		},
	}
	command.Flags().StringSliceVar(&hosts, "address", nil, "IPs and DNS names under which the server reaches the balancer host. Unset means NAME.")
	command.Flags().StringVarP(&i.output, "output", "o", "", "Directory to write the files to.")
	_ = command.MarkFlagRequired("output")
	return command
}
