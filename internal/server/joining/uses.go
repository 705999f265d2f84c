package joining

import (
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// maxPending leaves room for the batches of eight replicas. Beyond it the oldest entries, which
// crashes have left, are dropped. Their uses stay taken.
const maxPending = 8 * maxBatch

// uses is the part of an Invitation's status that joins change. Each use is either pending for a
// name, or spent. A name gets one Credential, so all the keys that ask for it share one pending use.
type uses struct {
	limit, used int32
	pending     []peering.PendingJoin
}

func usesOf(invitation *peering.Invitation) uses {
	return uses{limit: invitation.Spec.Uses, used: invitation.Status.Used, pending: slices.Clone(invitation.Status.Pending)}
}

func (u uses) equal(other uses) bool {
	return u.used == other.used && slices.Equal(u.pending, other.pending)
}

func (u uses) indexOf(name string) int {
	return slices.IndexFunc(u.pending, func(p peering.PendingJoin) bool { return p.Name == name })
}

func (u uses) hasRoomFor(name string) bool { return u.used < u.limit || u.indexOf(name) >= 0 }

// take makes a use pending for a name, unless one is already. There must be room for it.
func (u *uses) take(wanted peering.PendingJoin) {
	if i := u.indexOf(wanted.Name); i >= 0 {
		u.pending[i] = wanted
		return
	}
	u.used++
	u.pending = append(u.pending, wanted)
	u.pending = u.pending[max(len(u.pending)-maxPending, 0):]
}

// settle ends the pending uses whose names have been decided. holders has the Credentials that are
// known, by name. A use is spent if this invitation made the Credential, and given back if another
// key got the name by other means.
func (u *uses) settle(invitation *peering.Invitation, holders map[string]*peering.Credential) {
	u.pending = slices.DeleteFunc(u.pending, func(p peering.PendingJoin) bool {
		switch holder := holders[p.Name]; {
		case holder == nil:
			return false
		case cameFrom(holder, invitation):
			return true
		case holder.Spec.KeyHash != p.KeyHash:
			u.used--
			return true
		}
		return false // The machine is about to replace its own Credential.
	})
}

// cameFrom compares the time too, since a later invitation can have the same name.
func cameFrom(credential *peering.Credential, invitation *peering.Invitation) bool {
	return credential.Spec.Invitation == invitation.Name && credential.Spec.InviteTime.Equal(invitation.Status.InviteTime)
}
