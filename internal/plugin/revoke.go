package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// removalTimeout allows for a change of leader.
const removalTimeout = 20 * time.Second

var revocableRoles = []string{
	string(v1alpha1.CredentialRolePeer), string(v1alpha1.CredentialRoleBalancer), string(v1alpha1.CredentialRoleReplica),
	string(v1alpha1.CredentialRoleAdmin), string(v1alpha1.CredentialRoleViewer),
}

func newRevokeCommand(connect connector) *cobra.Command {
	var role string
	cmd := &cobra.Command{
		Use:   "revoke NAME",
		Short: "Shut a machine or a user out, and take a peer out of its balancers",
		Long: `Create a Revocation, which refuses every certificate that has been issued so far to
NAME, by joining or by "peer-apiserver issue". It acts on every replica, and on open
connections to the server. A peer or balancer host is removed at once, even if it is the last.

A replica is removed from the embedded etcd and stops, unless that would cost the quorum. It has
held the keys of the CAs, which stay valid.

To come back, a machine needs an invitation made after the revocation.`,
		Example: "  kubectl peering revoke db-1 -n prod\n  kubectl peering revoke lb-1 --role balancer\n  kubectl peering revoke server-3 --role replica\n  kubectl peering revoke alice --role viewer",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("revoke takes one name, not %d", len(args))
			}
			return nil
		},
		ValidArgsFunction: completeMachines(connect, &role),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !slices.Contains(revocableRoles, role) {
				return fmt.Errorf("--role must be one of %s, not %q", strings.Join(revocableRoles, ", "), role)
			}
			e, err := connect()
			if err != nil {
				return err
			}
			who := holder{Role: v1alpha1.CredentialRole(role), Name: args[0]}
			if who.Role == v1alpha1.CredentialRoleReplica {
				return e.revokeReplica(cmd.Context(), trimKind(who.Name, "serverreplica", "serverreplicas"))
			}
			if who.isMachine() {
				who.Name = trimKind(peerName(args), "credential", "credentials")
			}
			if who.Role == v1alpha1.CredentialRolePeer {
				who.Namespace = e.namespace
			}
			return e.revoke(cmd.Context(), who)
		},
	}
	cmd.Flags().StringVar(&role, "role", revocableRoles[0], "The role of the certificates: "+strings.Join(revocableRoles, ", ")+". Only a peer has a namespace.")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("role", cobra.FixedCompletions(revocableRoles, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

// revoke goes ahead for a name that nothing knows, because "peer-apiserver issue" leaves no record.
func (e *env) revoke(ctx context.Context, who holder) error {
	// Look first: the revocation removes the objects that would show the name.
	found, err := e.lookUp(ctx, who)
	if err != nil {
		return err
	}
	revocation, err := e.createRevocation(ctx, who)
	if err != nil {
		return err
	}
	printLine(e.out, "revocation/%s created: every certificate issued so far to %s is refused", revocation.Name, who)
	if who.Role == v1alpha1.CredentialRoleAdmin && who.Name == "admin" {
		printLine(e.errOut, `Warning: that includes admin.kubeconfig; run "peer-apiserver issue admin", or restart the server, which writes a new one`)
	}
	switch found {
	case machineUnknown:
		printLine(e.errOut, `Warning: %s has no PeerEndpoint and has not joined, so this matters only if "peer-apiserver issue" gave it a certificate`, who)
		for _, similar := range e.similarMachines(ctx, who) {
			printLine(e.errOut, "  Did you mean: kubectl peering revoke %s", similar.arguments())
		}
		printLine(e.errOut, "  To undo it:   kubectl delete revocation %s", revocation.Name)
	case machineRevoked:
		printLine(e.errOut, "%s was revoked before, and has not come back", who)
	case machineKnown:
		e.awaitRemoval(ctx, revocation.Name, who)
	case machineNotChecked:
	}
	return nil
}

func (e *env) createRevocation(ctx context.Context, who holder) (*v1alpha1.Revocation, error) {
	revocation, err := e.client.Revocations().Create(ctx,
		&v1alpha1.Revocation{ObjectMeta: metav1.ObjectMeta{GenerateName: revocationPrefix(who)}, Spec: v1alpha1.RevocationSpec(who)},
		metav1.CreateOptions{FieldManager: fieldManager})
	if isNotServed(err) {
		return nil, errors.New("this server has no Revocations, so nothing was revoked: upgrade it, or replace its CA as docs/security.md describes")
	}
	return revocation, err
}

// revocationPrefix has the holder's name in it if that is short and valid there.
func revocationPrefix(who holder) string {
	const room = 48
	if len(who.Name) > room || len(validation.IsDNS1123Subdomain(who.Name)) > 0 {
		return string(who.Role) + "-"
	}
	return string(who.Role) + "-" + who.Name + "-"
}

// awaitRemoval only warns if the leader is slow, since the revocation is in force either way.
func (e *env) awaitRemoval(ctx context.Context, name string, who holder) {
	err := wait.PollUntilContextTimeout(ctx, pollInterval, removalTimeout, true, func(ctx context.Context) (bool, error) {
		revocation, err := e.client.Revocations().Get(ctx, name, metav1.GetOptions{})
		if isLasting(err) {
			return false, err
		}
		return err == nil && revocation.Status.RemovalTime != nil, nil
	})
	if err != nil {
		printLine(e.errOut, `Warning: cannot confirm that the leader has removed %s (%v); "kubectl get revocation %s" shows when it has`, who, err, name)
		return
	}
	printLine(e.out, "%s is removed", who)
}
