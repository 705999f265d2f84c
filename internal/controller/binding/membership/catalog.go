// Package membership knows which peers and Nodes each binding's selector matches.
// It does no I/O, has no lock and reads no clock.
package membership

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// NodeScope is the scope of Nodes. The scope of a peer is its namespace.
const NodeScope = ""

// label is one label within a scope. With no key it stands for the whole scope.
type label struct{ scope, key, value string }

type selectorKey struct{ scope, selector string }

// Catalog matches members to selectors. It indexes both by label, so that a change
// costs time for the bindings that it affects, and not for all of them.
type Catalog[User comparable] struct {
	members  map[cache.ObjectName]*Member
	labelled Index[label, *Member]
	groups   map[selectorKey]*Group[User]
	anchored Index[label, *Group[User]]
	// onNode has, by Node name, the peers that take their provider ID from that Node.
	onNode Index[string, cache.ObjectName]
}

// Index is a map of sets that keeps no empty set.
type Index[K, V comparable] map[K]sets.Set[V]

// Add puts a value in the set of a key.
func (i Index[K, V]) Add(key K, value V) {
	if i[key] == nil {
		i[key] = sets.New[V]()
	}
	i[key].Insert(value)
}

// Remove takes a value out of the set of a key.
func (i Index[K, V]) Remove(key K, value V) {
	if delete(i[key], value); len(i[key]) == 0 {
		delete(i, key)
	}
}

// NewCatalog returns an empty catalog. User is whatever stands for a binding.
func NewCatalog[User comparable]() *Catalog[User] {
	return &Catalog[User]{
		members: map[cache.ObjectName]*Member{}, groups: map[selectorKey]*Group[User]{},
		labelled: Index[label, *Member]{}, anchored: Index[label, *Group[User]]{}, onNode: Index[string, cache.ObjectName]{},
	}
}

// SelectorOf returns the selector of a binding in the namespace, and the scope that it selects from.
func SelectorOf(namespace string, spec *v1alpha1.LBBindingSpec) (scope string, _ labels.Selector) {
	scope, given := namespace, spec.PeerSelector
	if spec.NodeSelector != nil {
		scope, given = NodeScope, spec.NodeSelector
	}
	selector, err := metav1.LabelSelectorAsSelector(given)
	if err != nil || given == nil {
		// Validation rules this out. Groups are keyed by the selector's text, which is empty
		// for both Nothing and Everything, so Nothing gets a scope of its own.
		return "/", labels.Nothing()
	}
	return scope, selector
}

func (m *Member) labelsIn(scope string) []label {
	all := []label{{scope: scope}}
	for key, value := range m.labels {
		all = append(all, label{scope, key, value})
	}
	return all
}

// GroupsOf returns the groups that select a member.
func (c *Catalog[User]) GroupsOf(scope string, m *Member) []*Group[User] {
	var groups []*Group[User]
	for _, l := range m.labelsIn(scope) {
		for g := range c.anchored[l] {
			if !m.excluded && g.selector.Matches(m.labels) {
				groups = append(groups, g)
			}
		}
	}
	return groups
}

// Put adds or replaces a member, or with nil removes it, and returns the groups that changed.
func (c *Catalog[User]) Put(name cache.ObjectName, m *Member, now time.Time) sets.Set[*Group[User]] {
	old := c.members[name]
	if old != nil && m != nil && old.equal(m) {
		return nil
	}
	changed := sets.New[*Group[User]]()
	if m != nil {
		for _, g := range c.GroupsOf(name.Namespace, m) {
			g.put(m)
			changed.Insert(g)
		}
	}
	if old != nil {
		for _, g := range c.GroupsOf(name.Namespace, old) {
			if !changed.Has(g) {
				g.remove(old)
				changed.Insert(g)
			}
		}
		for _, l := range old.labelsIn(name.Namespace) {
			c.labelled.Remove(l, old)
		}
		c.onNode.Remove(old.Backend.NodeName, name)
		delete(c.members, name)
	}
	if m != nil {
		for _, l := range m.labelsIn(name.Namespace) {
			c.labelled.Add(l, m)
		}
		if m.NeedsNode() {
			c.onNode.Add(m.Backend.NodeName, name)
		}
		c.members[name] = m
	}
	if name.Namespace == NodeScope {
		for peer := range c.onNode[name.Name] {
			changed.Insert(c.GroupsOf(peer.Namespace, c.members[peer])...)
		}
	}
	for g := range changed {
		g.current = nil
		g.Burst.note(now, len(g.Users))
	}
	return changed
}

// Join returns the group of a selector, which lasts until all its users have left.
func (c *Catalog[User]) Join(user User, scope string, selector labels.Selector) *Group[User] {
	key := selectorKey{scope, selector.String()}
	g := c.groups[key]
	if g == nil {
		g = &Group[User]{key: key, selector: selector, anchor: c.anchorOf(scope, selector), Users: map[User]int{}}
		for m := range c.labelled[g.anchor] {
			if !m.excluded && selector.Matches(m.labels) {
				g.members = append(g.members, m)
				g.count(m, 1)
			}
		}
		slices.SortFunc(g.members, byName)
		c.groups[key] = g
		c.anchored.Add(g.anchor, g)
	}
	g.Users[user]++
	return g
}

// Leave undoes one Join. It does nothing if g is nil.
func (c *Catalog[User]) Leave(user User, g *Group[User]) {
	if g == nil {
		return
	}
	if g.Users[user]--; g.Users[user] == 0 {
		delete(g.Users, user)
	}
	if len(g.Users) == 0 {
		delete(c.groups, g.key)
		c.anchored.Remove(g.anchor, g)
	}
}

// anchorOf picks the least common of the labels that a selector requires.
func (c *Catalog[User]) anchorOf(scope string, selector labels.Selector) label {
	best := label{scope: scope}
	count := func(l label) int { return len(c.labelled[l]) + len(c.anchored[l]) }
	requirements, _ := selector.Requirements()
	for _, r := range requirements {
		values := r.ValuesUnsorted()
		if len(values) != 1 || r.Operator() != selection.Equals && r.Operator() != selection.In {
			continue
		}
		if l := (label{scope, r.Key(), values[0]}); best.key == "" || count(l) < count(best) {
			best = l
		}
	}
	return best
}

// Snapshot returns the current members of a group. It is built once for each change.
func (c *Catalog[User]) Snapshot(g *Group[User]) *Snapshot {
	if g.current != nil {
		return g.current
	}
	g.current = snapshotOf(slices.Clone(g.members), g.sharingAddresses)
	g.sharingAddresses = g.current.SharingAddresses
	for i, m := range g.current.Members {
		if !m.NeedsNode() {
			continue
		}
		if node := c.members[cache.NewObjectName(NodeScope, m.Backend.NodeName)]; node != nil {
			g.current.Backends[i].ProviderID = node.Backend.ProviderID
		}
	}
	return g.current
}
