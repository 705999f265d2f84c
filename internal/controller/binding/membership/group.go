package membership

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Group is the members of one selector. All bindings with that selector share it.
type Group[User comparable] struct {
	// Users counts how often each user has joined and not left. Callers must not change it.
	Users map[User]int
	Burst Burst

	key      selectorKey
	selector labels.Selector
	// anchor is a label that all members have, under which the group is indexed.
	anchor label
	// members is sorted by name, and heard counts those whose signal is Heard.
	members []*Member
	heard   int
	// current is nil after a change, until a binding needs it.
	current *Snapshot
	// sharingAddresses passes from one snapshot to the next. It is nil after a member has joined, left or moved.
	sharingAddresses func() []int
}

// Heard is the same as the snapshot's, without the cost of building one.
func (g *Group[User]) Heard() bool { return g.heard > 0 }

// put adds or replaces a member.
func (g *Group[User]) put(m *Member) {
	i, found := g.find(m)
	if !found || !slices.Equal(g.members[i].Backend.Addresses, m.Backend.Addresses) {
		g.sharingAddresses = nil
	}
	if found {
		g.count(g.members[i], -1)
		g.members[i] = m
	} else {
		g.members = slices.Insert(g.members, i, m)
	}
	g.count(m, 1)
}

func (g *Group[User]) remove(m *Member) {
	i, _ := g.find(m)
	g.members, g.sharingAddresses = slices.Delete(g.members, i, i+1), nil
	g.count(m, -1)
}

func (g *Group[User]) find(m *Member) (i int, found bool) {
	return slices.BinarySearchFunc(g.members, m, byName)
}

func (g *Group[User]) count(m *Member, change int) {
	if m.Signal == Heard {
		g.heard += change
	}
}

func byName(a, b *Member) int { return cmp.Compare(a.Backend.Name, b.Backend.Name) }
