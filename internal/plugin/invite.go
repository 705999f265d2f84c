package plugin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	formatToken = "token"
	maxTTL      = 365 * 24 * time.Hour
)

// inviteOptions are the flags of invite. Those that need no parsing go straight into spec.
type inviteOptions struct {
	spec   v1alpha1.InvitationSpec
	labels []string
	ttl    time.Duration
	output string
}

func newInviteCommand(connect connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "invite (peer | balancer | replica)",
		Short: "Print a command with which machines join",
		Long: `Create an Invitation, and print the command to run on each machine. The token in it
is shown only this once: the server keeps just a hash of its secret.`,
		Args: cobra.ArbitraryArgs,
		// With the role missing or mistyped, the flags are not the mistake to report.
		FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true},
		RunE: func(*cobra.Command, []string) error {
			return errors.New(`say what to invite: "kubectl peering invite peer", "kubectl peering invite balancer" or "kubectl peering invite replica"`)
		},
	}
	cmd.AddCommand(newInvitePeerCommand(connect), newInviteBalancerCommand(connect), newInviteReplicaCommand(connect))
	return cmd
}

func newInvitePeerCommand(connect connector) *cobra.Command {
	options := inviteOptions{spec: v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRolePeer}}
	cmd := options.newCommand(connect)
	cmd.Short = "Invite machines to be peers in the namespace"
	cmd.Example = "  kubectl peering invite peer --labels app=db --uses 3\n" +
		"  kubectl peering invite peer -n prod --labels app=web --name-prefix web- --cidr 192.0.2.0/24 --uses 50 -o token"
	cmd.Flags().Int32Var(&options.spec.Limits.MaxWeight, "max-weight", 1, "The highest weight that a machine may give itself.")
	return cmd
}

func newInviteBalancerCommand(connect connector) *cobra.Command {
	options := inviteOptions{spec: v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRoleBalancer, Limits: v1alpha1.PeerLimits{MaxWeight: 1}}}
	cmd := options.newCommand(connect)
	cmd.Short = "Invite machines to be the balancer hosts of a provider"
	cmd.Example = "  kubectl peering invite balancer --provider edge --uses 2"
	cmd.Flags().StringVar(&options.spec.Provider, "provider", "", "The LBProvider that the hosts will serve. It is created if there is none.")
	cobra.CheckErr(cmd.MarkFlagRequired("provider"))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("provider", completeProviders(connect)))
	return cmd
}

func newInviteReplicaCommand(connect connector) *cobra.Command {
	options := inviteOptions{spec: v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRoleReplica, Limits: v1alpha1.PeerLimits{MaxWeight: 1}}}
	cmd := options.newCommand(connect)
	cmd.Short = "Invite machines to be replicas of a standalone server"
	cmd.Long = `Invite machines to be replicas of a standalone server, and members of its embedded etcd.
Whoever has the token can get the keys of all CAs.`
	cmd.Example = "  kubectl peering invite replica --uses 2"
	return cmd
}

// newCommand returns what the subcommands of all roles have in common.
func (o *inviteOptions) newCommand(connect connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:               string(o.spec.Role),
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.complete(); err != nil {
				return err
			}
			e, err := connect()
			if err != nil {
				return err
			}
			if o.spec.Role != v1alpha1.CredentialRolePeer {
				if err := e.useSystemNamespace(cmd); err != nil {
					return err
				}
			}
			return e.invite(cmd.Context(), o.spec, o.output)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.spec.NamePrefix, "name-prefix", "", "What the name of each machine must start with.")
	if o.spec.Role != v1alpha1.CredentialRoleReplica {
		flags.StringSliceVar(&o.labels, "labels", nil, "The labels that the machines get, as KEY=VALUE,KEY=VALUE. They cannot choose others.")
		flags.StringSliceVar(&o.spec.Limits.CIDRs, "cidr", nil, "The networks that the machines' addresses must be in. Unset allows any that the server does.")
	}
	flags.Int32Var(&o.spec.Uses, "uses", 1, "How many machines may join.")
	flags.DurationVar(&o.ttl, "ttl", time.Hour, "How long machines can join for. Those that have joined stay after that.")
	flags.StringVarP(&o.output, "output", "o", "", "Set to token to print only the token.")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{formatToken}, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

// complete fills in the rest of spec. It refuses zeros, which the server would replace with its
// defaults, and leaves the other checks to the server.
func (o *inviteOptions) complete() (err error) {
	var errs []error
	if o.spec.Limits.Labels, err = cli.ParseLabels(o.labels); err != nil {
		errs = append(errs, fmt.Errorf("--labels: %w", err))
	}
	if o.spec.Uses < 1 {
		errs = append(errs, errors.New("--uses must be at least 1"))
	}
	if o.spec.Limits.MaxWeight < 1 {
		errs = append(errs, errors.New("--max-weight must be at least 1"))
	}
	if o.ttl < time.Second || o.ttl > maxTTL {
		errs = append(errs, fmt.Errorf("--ttl is %v, and must be from 1s to %.0fh (a year)", o.ttl, maxTTL.Hours()))
	}
	if o.output != "" && o.output != formatToken {
		errs = append(errs, fmt.Errorf("--output must be %s or unset, not %q", formatToken, o.output))
	}
	o.spec.TTLSeconds = int32(o.ttl / time.Second)
	return errors.Join(errs...)
}

// invite sends only the hash of the secret, so neither the server nor a log of requests has the secret.
func (e *env) invite(ctx context.Context, spec v1alpha1.InvitationSpec, output string) error {
	secret := join.NewSecret()
	spec.SecretHash = join.HashSecret(secret)
	invitations := e.client.Invitations(e.namespace)
	invitation, err := invitations.Create(ctx, &v1alpha1.Invitation{ObjectMeta: metav1.ObjectMeta{GenerateName: string(spec.Role) + "-"}, Spec: spec},
		metav1.CreateOptions{FieldManager: fieldManager})
	if isNotServed(err) {
		return errors.New(`this server has no Invitations: upgrade it, or give the machine a certificate with "peer-apiserver issue"`)
	}
	if err != nil {
		return err
	}
	program, advice := "peer-agent", ", with --port for each port of its service"
	switch spec.Role {
	case v1alpha1.CredentialRoleReplica:
		program, advice = "peer-apiserver --standalone", ", with any flags and --provider-config that the other replicas have"
		e.warnOfTwoReplicas(ctx, int(spec.Uses))
	case v1alpha1.CredentialRoleBalancer:
		program, advice = "peer-balancer", ""
		// The provider comes second, so that a refused invitation leaves none behind.
		if err := e.ensureProvider(ctx, spec.Provider); err != nil {
			// If this fails too, what stays is an invitation whose secret nobody has.
			_ = invitations.Delete(ctx, invitation.Name, metav1.DeleteOptions{})
			return err
		}
	}
	text := join.Token{
		Role: spec.Role, Namespace: invitation.Namespace, Invitation: invitation.Name,
		Secret: secret, CAHash: invitation.Status.CAHash, ServerURLs: invitation.Status.ServerURLs,
	}.Encode()
	if output != formatToken {
		printLine(e.errOut, "invitation/%s created in namespace %s. Within %s, run this on %s%s:",
			invitation.Name, invitation.Namespace, formatSeconds(invitation.Spec.TTLSeconds), machines(invitation.Spec.Uses), advice)
		text = program + " --join " + text
	}
	// This is the only copy of the secret, so a failed write is an error.
	_, err = fmt.Fprintln(e.out, printable(text))
	return err
}

// formatSeconds leaves out trailing zero units, and so gives "1h" for "1h0m0s".
func formatSeconds(seconds int32) string {
	text := (time.Duration(seconds) * time.Second).String()
	if seconds%60 == 0 {
		text = strings.TrimSuffix(text, "0s")
	}
	if seconds%3600 == 0 {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

func machines(count int32) string {
	if count == 1 {
		return "one machine"
	}
	return fmt.Sprintf("each of up to %d machines", count)
}

// ensureProvider creates an LBProvider unless there is one. It reads first, because a user may
// have the right to invite to a provider and not to create one.
func (e *env) ensureProvider(ctx context.Context, name string) error {
	provider, err := e.client.LBProviders().Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return e.createProvider(ctx, name)
	case err != nil:
		return err
	case metav1.HasLabel(provider.ObjectMeta, v1alpha1.LabelMirror):
		printLine(e.errOut, "Warning: lbprovider/%s mirrors a %s provider in the server's configuration; its bindings move to the hosts that join once it is removed from there",
			name, provider.Labels[v1alpha1.LabelMirror])
	case !provider.Status.Default:
		e.explainNotDefault(name)
	}
	return nil
}

// explainNotDefault heads off a mistake that shows no error: a binding that names no provider
// works, but runs elsewhere and cannot be moved.
func (e *env) explainNotDefault(provider string) {
	printLine(e.errOut, `To use these hosts, give a binding "provider: %[1]s", or make that the default: kubectl patch lbprovider %[1]s -p '{"spec": {"default": true}}'`, provider)
}

func (e *env) createProvider(ctx context.Context, name string) error {
	_, err := e.client.LBProviders().Create(ctx, &v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{FieldManager: fieldManager})
	switch {
	case err == nil:
		printLine(e.errOut, "lbprovider/%s created", name)
		e.explainNotDefault(name)
	case isNotServed(err):
		return errors.New("this server has no LBProviders, because its --runtime-config turns lbbindings off")
	case !apierrors.IsAlreadyExists(err):
		return fmt.Errorf("there is no lbprovider/%s, and it cannot be created: %w", name, err)
	}
	return nil
}

// isNotServed tells whether a create failed because the server lacks the resource. Its only other
// 404 is for a namespace that does not exist.
func isNotServed(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsNotFound(err) && (status.ErrStatus.Details == nil || status.ErrStatus.Details.Kind != "namespaces")
}
