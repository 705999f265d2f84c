package membership

import (
	"cmp"
	"net/netip"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Snapshot is the members of one selector at one moment. All bindings with that
// selector share it, and it is immutable.
type Snapshot struct {
	// Members[i] is the source of Backends[i]. Both are sorted by name.
	Members  []*Member
	Backends []provider.Backend
	// SharingAddresses returns the indexes of the members that have an address in common
	// with another. It works them out on first use, so that no lock need be taken meanwhile.
	SharingAddresses func() []int

	// Heard tells whether any member's signal is Heard, and FirstHeard since when.
	Heard      bool
	FirstHeard time.Time
	// OutageStart and LastLoss are the first and last loss of the latest outage, and Window is
	// the longest of its members' windows. Losses belong to one outage while no more than
	// that window lies between them. All three are zero if no member is lost.
	OutageStart, LastLoss time.Time
	Window                time.Duration
}

// NewSnapshot sorts members, and keeps the slice.
func NewSnapshot(members []*Member) *Snapshot {
	slices.SortFunc(members, byName)
	return snapshotOf(members, nil)
}

// snapshotOf keeps members, which are sorted. sharing, unless it is nil, comes from a snapshot with the same names and addresses.
func snapshotOf(members []*Member, sharing func() []int) *Snapshot {
	if sharing == nil {
		sharing = sync.OnceValue(func() []int { return sharingAddresses(members) })
	}
	s := &Snapshot{Members: members, Backends: make([]provider.Backend, len(members)), SharingAddresses: sharing}
	var losses []*Member
	for i, m := range members {
		s.Backends[i] = m.Backend
		switch {
		case m.Signal == Lost:
			losses = append(losses, m)
		case m.Signal == Heard && (!s.Heard || m.Since.Before(s.FirstHeard)):
			s.Heard, s.FirstHeard = true, m.Since
		}
	}
	slices.SortStableFunc(losses, func(a, b *Member) int { return b.Since.Compare(a.Since) })
	for i, m := range losses {
		if i > 0 && s.OutageStart.Sub(m.Since) > max(s.Window, m.Window) {
			break
		}
		s.OutageStart, s.LastLoss, s.Window = m.Since, losses[0].Since, max(s.Window, m.Window)
	}
	return s
}

func sharingAddresses(members []*Member) []int {
	users := make(map[netip.Addr]int, len(members))
	for _, m := range members {
		for _, address := range m.Backend.Addresses {
			users[address]++
		}
	}
	var indexes []int
	for i, m := range members {
		if slices.ContainsFunc(m.Backend.Addresses, func(address netip.Addr) bool { return users[address] > 1 }) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// LostSince tells whether a member that was heard in an earlier snapshot is lost in this
// one. If earlier is nil, any loss counts. Comparing times would not do, because losses
// arrive in any order, some with equal times.
func (s *Snapshot) LostSince(earlier *Snapshot) bool {
	if s == earlier || s.LastLoss.IsZero() {
		return false
	}
	return earlier == nil || earlier.Heard && slices.ContainsFunc(earlier.Members, func(m *Member) bool {
		if m.Signal != Heard {
			return false
		}
		i, found := IndexOf(s.Backends, m.Backend.Name)
		return found && s.Members[i].Signal == Lost
	})
}

// IndexOf searches backends that are sorted by name.
func IndexOf(backends []provider.Backend, name string) (i int, found bool) {
	return sort.Find(len(backends), func(i int) int { return cmp.Compare(name, backends[i].Name) })
}
