package joining

import (
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const maxHostsOfAProvider = 16

// occupants are what is stored under a name. Each may be nil.
type occupants struct {
	peer   *peering.PeerEndpoint
	stored *peering.Credential
	// holder is stored, unless that was revoked.
	holder *peering.Credential
}

// rules decide who of a batch may join. They read and write nothing.
type rules struct {
	invitation  *peering.Invitation
	revocations *revocation.List
	now         time.Time

	// hosts are the names of the provider's hosts. It is nil for peers.
	hosts sets.Set[string]
	// uses grows with each machine that may join.
	uses uses
}

// decide takes a use for a machine unless it has had one, or says why it cannot join.
func (r *rules) decide(wanted peering.PendingJoin, found occupants) error {
	invitation, role := r.invitation, pki.Role(r.invitation.Spec.Role)
	if r.revocations.Bars(role, invitation.Namespace, wanted.Name, invitation.Status.InviteTime.Time) {
		return refuse(join.ReasonRevoked, "%s was revoked after this token was made; it can join with a new one from: kubectl peering invite", wanted.Name)
	}
	// A join that was cut short can be finished even after the invitation has expired or been used up.
	if isRetry(invitation, wanted, found.holder) {
		return nil
	}
	if end := invitation.Status.ExpirationTime.Time; !r.now.Before(end) && !slices.Contains(r.uses.pending, wanted) {
		return refuse(join.ReasonTokenExpired, "the token expired at %s; make a new one with: kubectl peering invite", end.UTC().Format(time.RFC3339))
	}
	// This comes before the name, so that a spent token cannot be used to find out which names exist.
	if !r.uses.hasRoomFor(wanted.Name) {
		return refuse(join.ReasonTokenUsedUp, "the token is used up (it was made with --uses %d); make a new one with: kubectl peering invite", invitation.Spec.Uses)
	}
	if err := r.checkName(wanted, found); err != nil {
		return err
	}
	if r.hosts != nil && r.hostsBesides(wanted.Name) >= maxHostsOfAProvider {
		return refuse(metav1.StatusReasonInvalid, "the provider %s has %d hosts, which is the most; remove one with: kubectl peering revoke --role balancer NAME",
			invitation.Spec.Provider, maxHostsOfAProvider)
	}
	r.uses.take(wanted)
	return nil
}

// hostsBesides counts the provider's other hosts, and those that are joining with this token at any replica.
func (r *rules) hostsBesides(name string) int {
	others := r.hosts.Clone()
	for _, pending := range r.uses.pending {
		others.Insert(pending.Name)
	}
	return others.Delete(name).Len()
}

func (r *rules) checkName(wanted peering.PendingJoin, found occupants) error {
	invitation := r.invitation
	switch {
	case found.holder != nil:
		return checkHolder(invitation, wanted, found.holder)
	case found.peer == nil:
		return nil
	case found.peer.DeletionTimestamp != nil, r.revocations.AwaitsRemoval(found.peer):
		// The new machine must not inherit what the revoked one wrote.
		return apierrors.NewServiceUnavailable(fmt.Sprintf("the PeerEndpoint of an earlier %s was revoked or deleted, and has yet to go; try again", wanted.Name))
	}
	return refuse(join.ReasonNameTaken, "the PeerEndpoint %[1]s/%[2]s exists and has not joined, so a token cannot take it; "+
		"if it is this machine's, stop the agent that has its certificate, run \"kubectl delete peerendpoint -n %[1]s %[2]s\" and join again", invitation.Namespace, wanted.Name)
}

// checkHolder refuses a name that another key has. A machine may join again with its own key, and then has the new invitation's limits.
func checkHolder(invitation *peering.Invitation, wanted peering.PendingJoin, holder *peering.Credential) error {
	if holder == nil || holder.Spec.KeyHash == wanted.KeyHash && holder.Spec.Role == invitation.Spec.Role && holder.Spec.Provider == invitation.Spec.Provider {
		return nil
	}
	return refuse(join.ReasonNameTaken, "the name %s is taken by a machine that has joined; to replace that machine, run %q and then make a new token",
		wanted.Name, revokeCommand(holder))
}

func revokeCommand(credential *peering.Credential) string {
	if role := credential.Spec.Role; role != peering.CredentialRolePeer {
		return "kubectl peering revoke --role " + string(role) + " " + strings.TrimPrefix(credential.Name, join.ReplicaPrefix)
	}
	return "kubectl peering revoke -n " + credential.Namespace + " " + credential.Name
}

func isRetry(invitation *peering.Invitation, wanted peering.PendingJoin, stored *peering.Credential) bool {
	return stored != nil && stored.Spec.KeyHash == wanted.KeyHash && cameFrom(stored, invitation)
}

// newCredential returns the Credential that takes the place of old, which may be nil.
func newCredential(invitation *peering.Invitation, wanted peering.PendingJoin, old *peering.Credential, now time.Time) *peering.Credential {
	joined := now.Truncate(time.Microsecond) // As it is stored.
	switch {
	case isRetry(invitation, wanted, old):
		joined = old.Spec.JoinTime.Time
	case old != nil && !joined.After(old.Spec.JoinTime.Time):
		// Renewal gives a name to the later join, even if the replicas' clocks differ.
		joined = old.Spec.JoinTime.Add(time.Microsecond)
	}
	return &peering.Credential{
		ObjectMeta: metav1.ObjectMeta{Namespace: invitation.Namespace, Name: wanted.Name},
		Spec: peering.CredentialSpec{
			Role: invitation.Spec.Role, Provider: invitation.Spec.Provider, KeyHash: wanted.KeyHash, Limits: invitation.Spec.Limits,
			Invitation: invitation.Name, InviteTime: *invitation.Status.InviteTime, JoinTime: metav1.NewMicroTime(joined),
		},
	}
}
