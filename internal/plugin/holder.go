package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const maxSuggestions = 5

// holder is a machine or a user that certificates are issued to.
type holder v1alpha1.RevocationSpec

// machineHolder returns the holder that a PeerEndpoint or Credential stands for.
func machineHolder(object metav1.ObjectMeta, isBalancerHost bool) holder {
	if isBalancerHost {
		return holder{Role: v1alpha1.CredentialRoleBalancer, Name: object.Name}
	}
	return holder{Role: v1alpha1.CredentialRolePeer, Namespace: object.Namespace, Name: object.Name}
}

func (h holder) isMachine() bool {
	return h.Role == v1alpha1.CredentialRolePeer || h.Role == v1alpha1.CredentialRoleBalancer
}

func (h holder) String() string {
	switch h.Role {
	case v1alpha1.CredentialRolePeer:
		return "the peer " + h.Namespace + "/" + h.Name
	case v1alpha1.CredentialRoleBalancer:
		return "the balancer host " + h.Name
	default:
		return "the " + string(h.Role) + " " + h.Name
	}
}

// arguments returns the holder as it is given to revoke.
func (h holder) arguments() string {
	if h.Role == v1alpha1.CredentialRolePeer {
		return h.Name + " -n " + h.Namespace
	}
	return h.Name + " --role " + string(h.Role)
}

// lookupResult says whether the server has a record of a holder.
type lookupResult int

const (
	// machineNotChecked is for users, of whom there are no records, and for records that cannot be read.
	machineNotChecked lookupResult = iota
	machineKnown
	machineUnknown
	// machineRevoked has no record, because an earlier Revocation has removed it.
	machineRevoked
)

// lookUp fails only if the name belongs to something that revoking it as a peer would leave alone.
func (e *env) lookUp(ctx context.Context, who holder) (lookupResult, error) {
	if !who.isMachine() {
		return machineNotChecked, nil
	}
	namespace := cmp.Or(who.Namespace, systemNamespace)
	peer, peerErr := e.client.PeerEndpoints(namespace).Get(ctx, who.Name, metav1.GetOptions{})
	credential, credentialErr := e.client.Credentials(namespace).Get(ctx, who.Name, metav1.GetOptions{})
	var recorded holder
	switch {
	case credentialErr == nil:
		recorded = machineHolder(credential.ObjectMeta, credential.Spec.Role == v1alpha1.CredentialRoleBalancer)
	case peerErr == nil:
		role := peer.Labels[v1alpha1.LabelRole]
		if role == v1alpha1.RolePeerAPIServer {
			return machineNotChecked, fmt.Errorf(`%s is the record of a replica; "kubectl peering status" has its name for: kubectl peering revoke --role replica NAME`, who.Name)
		}
		if role != "" && role != v1alpha1.RoleBalancer {
			return machineNotChecked, fmt.Errorf("%s is the server's record of a %s, which has no certificate that can be revoked", who.Name, role)
		}
		recorded = machineHolder(peer.ObjectMeta, role == v1alpha1.RoleBalancer)
	case !apierrors.IsNotFound(peerErr) || !apierrors.IsNotFound(credentialErr):
		return machineNotChecked, nil
	}
	switch {
	case recorded == who:
		return machineKnown, nil
	case recorded.Role == v1alpha1.CredentialRoleBalancer:
		return machineNotChecked, fmt.Errorf("%s is a balancer host; run: kubectl peering revoke %s", who.Name, recorded.arguments())
	case e.hasRevocation(ctx, who):
		return machineRevoked, nil
	}
	return machineUnknown, nil
}

// hasRevocation is for a hint, and so says no if it cannot read them.
func (e *env) hasRevocation(ctx context.Context, who holder) bool {
	revocations, err := e.client.Revocations().List(ctx, metav1.ListOptions{})
	return err == nil && slices.ContainsFunc(revocations.Items, func(r v1alpha1.Revocation) bool { return holder(r.Spec) == who })
}

// listMachines returns those that have a PeerEndpoint or a Credential. It is for hints, and so leaves
// out what it cannot read.
func (e *env) listMachines(ctx context.Context, namespace string) sets.Set[holder] {
	found := sets.New[holder]()
	if peers, err := e.client.PeerEndpoints(namespace).List(ctx, metav1.ListOptions{}); err == nil {
		for i := range peers.Items {
			if role := peers.Items[i].Labels[v1alpha1.LabelRole]; role == "" || role == v1alpha1.RoleBalancer {
				found.Insert(machineHolder(peers.Items[i].ObjectMeta, role != ""))
			}
		}
	}
	if credentials, err := e.client.Credentials(namespace).List(ctx, metav1.ListOptions{}); err == nil {
		for _, credential := range credentials.Items {
			if role := credential.Spec.Role; role != v1alpha1.CredentialRoleReplica {
				found.Insert(machineHolder(credential.ObjectMeta, role == v1alpha1.CredentialRoleBalancer))
			}
		}
	}
	return found
}

// similarMachines returns the machines with this name in another namespace or role, or if there
// are none, those whose names are spelt much like it.
func (e *env) similarMachines(ctx context.Context, who holder) []holder {
	all := e.listMachines(ctx, metav1.NamespaceAll).UnsortedList()
	slices.SortFunc(all, func(a, b holder) int { return cmp.Compare(a.arguments(), b.arguments()) })
	similar := slices.DeleteFunc(slices.Clone(all), func(h holder) bool { return h.Name != who.Name })
	if len(similar) == 0 {
		similar = slices.DeleteFunc(all, func(h holder) bool { return !isMisspelling(who.Name, h.Name) })
	}
	return similar[:min(len(similar), maxSuggestions)]
}

// isMisspelling uses cobra's rule for a mistyped command: at most two edits, or the start of the name.
func isMisspelling(typed, name string) bool {
	parent := &cobra.Command{SuggestionsMinimumDistance: 2}
	parent.AddCommand(&cobra.Command{Use: name, Run: func(*cobra.Command, []string) {}})
	return len(parent.SuggestionsFor(typed)) > 0
}
