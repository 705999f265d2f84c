package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

const membershipVersion = 1

// MembershipFile has the Membership. It is kept beside the CAs, so that whoever has those cannot found
// a second cluster with them, even after etcd's files are deleted.
func MembershipFile(dir string) string { return filepath.Join(PKI(dir), "membership.json") }

// MemberState is how far a replica has come in its cluster.
type MemberState string

// The states, in their order.
const (
	// Joining has no etcd data that counts, and needs its token to go on.
	Joining MemberState = "Joining"
	// Learner has started etcd, and has not seen its own promotion.
	Learner MemberState = "Learner"
	Voter   MemberState = "Voter"
	// Removed can only join again, with a new token.
	Removed MemberState = "Removed"
)

// Membership is a replica's place in a cluster of embedded etcds. A server that has neither joined
// nor been joined has none.
type Membership struct {
	Version int         `json:"version"`
	State   MemberState `json:"state"`
	Member
	// ClusterID and MemberID are etcd's. They are 0 while joining, and from a restore until the next start.
	ClusterID uint64 `json:"clusterID,string"`
	MemberID  uint64 `json:"memberID,string"`
	// Others are the other members, as last seen.
	Others []Member `json:"others,omitempty"`
	// Former are the other members from before a restore, until one joins again.
	Former []Member `json:"former,omitempty"`
	// Replaces lists the clusters that this one took the place of, by a restore or a recovery.
	Replaces []uint64 `json:"replaces,omitempty"`

	// Key is the private key with which it joined, in PEM, and Invitation names the token. A founder has neither.
	Key        string `json:"key,omitempty"`
	Invitation string `json:"invitation,omitempty"`
}

// Member is a member of the embedded etcd.
type Member struct {
	Name    string `json:"name"`
	PeerURL string `json:"peerURL"`
}

// ReadMembership returns nil if the directory has none.
func ReadMembership(dir string) (*Membership, error) {
	content, err := os.ReadFile(MembershipFile(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	membership := &Membership{}
	if err == nil {
		err = statefile.Decode(content, membershipVersion, membership)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", MembershipFile(dir), err)
	}
	return membership, nil
}

// IsMember says whether the replica has a place in etcd, as far as it knows. m may be nil.
func (m *Membership) IsMember() bool { return m != nil && (m.State == Learner || m.State == Voter) }

// Write stores the Membership, unless the file says the same.
func (m Membership) Write(dir string) error {
	m.Version = membershipVersion
	content, err := json.MarshalIndent(m, "", "  ")
	if err := errors.Join(err, os.MkdirAll(PKI(dir), 0o700)); err != nil {
		return err
	}
	return atomicfile.Update(MembershipFile(dir), append(content, '\n'), 0o600)
}

// AfterRestore returns the Membership of the cluster of one that a restore makes in this replica's place.
func (m Membership) AfterRestore() Membership {
	if m.ClusterID != 0 {
		m.Replaces = append(m.Replaces, m.ClusterID)
	}
	m.Former = append(m.Former, m.Others...)
	m.State, m.ClusterID, m.MemberID, m.Others = Voter, 0, 0, nil
	return m
}
