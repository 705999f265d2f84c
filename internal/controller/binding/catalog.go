package binding

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

// nodeScope is the namespace under which the catalog keeps Nodes.
const nodeScope = ""

// label is one label within a namespace. With no key it stands for the whole namespace.
type label struct{ scope, key, value string }

type selectorKey struct{ scope, selector string }

// group is the members of one selector, shared by the bindings that have it.
type group struct {
	key      selectorKey
	selector labels.Selector
	// anchor is a label that all members have.
	anchor  label
	members map[string]*member
	users   sets.Set[*entry]
	// current is nil after a change, until a binding needs it.
	current *snapshot
	burst   burst
}

// catalog matches members to selectors. It is indexed both ways by label, so that
// a change costs as much as the bindings that it concerns, and not all of them.
type catalog struct {
	members  map[cache.ObjectName]*member
	labelled index[label, *member]
	groups   map[selectorKey]*group
	anchored index[label, *group]
	// onNode has the peers that take their provider ID from each Node.
	onNode index[string, cache.ObjectName]
}

// index is a map of sets that keeps no empty set.
type index[K, V comparable] map[K]sets.Set[V]

func (i index[K, V]) add(key K, value V) {
	if i[key] == nil {
		i[key] = sets.New[V]()
	}
	i[key].Insert(value)
}

func (i index[K, V]) remove(key K, value V) {
	if delete(i[key], value); len(i[key]) == 0 {
		delete(i, key)
	}
}

func newCatalog() *catalog {
	return &catalog{
		members: map[cache.ObjectName]*member{}, groups: map[selectorKey]*group{},
		labelled: index[label, *member]{}, anchored: index[label, *group]{}, onNode: index[string, cache.ObjectName]{},
	}
}

func (m *member) labelsIn(scope string) []label {
	all := []label{{scope: scope}}
	for key, value := range m.labels {
		all = append(all, label{scope, key, value})
	}
	return all
}

func (m *member) borrowsProviderID() bool {
	return !m.backend.Node && m.backend.ProviderID == "" && m.backend.NodeName != ""
}

// groupsOf returns the groups that select a member.
func (c *catalog) groupsOf(scope string, m *member) []*group {
	var groups []*group
	for _, l := range m.labelsIn(scope) {
		for g := range c.anchored[l] {
			if !m.excluded && g.selector.Matches(m.labels) {
				groups = append(groups, g)
			}
		}
	}
	return groups
}

// put adds or replaces a member, or with nil removes it, and returns the groups that changed.
func (c *catalog) put(name cache.ObjectName, m *member) sets.Set[*group] {
	old := c.members[name]
	if old != nil && m != nil && old.equal(m) {
		return nil
	}
	changed := sets.New[*group]()
	if old != nil {
		for _, g := range c.groupsOf(name.Namespace, old) {
			delete(g.members, name.Name)
			changed.Insert(g)
		}
		for _, l := range old.labelsIn(name.Namespace) {
			c.labelled.remove(l, old)
		}
		c.onNode.remove(old.backend.NodeName, name)
		delete(c.members, name)
	}
	if m != nil {
		for _, g := range c.groupsOf(name.Namespace, m) {
			g.members[name.Name] = m
			changed.Insert(g)
		}
		for _, l := range m.labelsIn(name.Namespace) {
			c.labelled.add(l, m)
		}
		if m.borrowsProviderID() {
			c.onNode.add(m.backend.NodeName, name)
		}
		c.members[name] = m
	}
	if name.Namespace == nodeScope {
		for peer := range c.onNode[name.Name] {
			changed.Insert(c.groupsOf(peer.Namespace, c.members[peer])...)
		}
	}
	for g := range changed {
		g.current = nil
	}
	return changed
}

// join returns the group of a selector, which lasts until all its users have left.
func (c *catalog) join(user *entry, scope string, selector labels.Selector) *group {
	key := selectorKey{scope, selector.String()}
	g := c.groups[key]
	if g == nil {
		g = &group{key: key, selector: selector, anchor: c.anchorOf(scope, selector), members: map[string]*member{}, users: sets.New[*entry]()}
		for m := range c.labelled[g.anchor] {
			if !m.excluded && selector.Matches(m.labels) {
				g.members[m.backend.Name] = m
			}
		}
		c.groups[key] = g
		c.anchored.add(g.anchor, g)
	}
	g.users.Insert(user)
	return g
}

func (c *catalog) leave(user *entry, g *group) {
	if delete(g.users, user); len(g.users) == 0 {
		delete(c.groups, g.key)
		c.anchored.remove(g.anchor, g)
	}
}

// anchorOf picks the least common of the labels that a selector insists on.
func (c *catalog) anchorOf(scope string, selector labels.Selector) label {
	best := label{scope: scope}
	crowd := func(l label) int { return len(c.labelled[l]) + len(c.anchored[l]) }
	requirements, _ := selector.Requirements()
	for _, r := range requirements {
		values := r.ValuesUnsorted()
		if len(values) != 1 || r.Operator() != selection.Equals && r.Operator() != selection.In {
			continue
		}
		if l := (label{scope, r.Key(), values[0]}); best.key == "" || crowd(l) < crowd(best) {
			best = l
		}
	}
	return best
}

func (c *catalog) snapshot(g *group) *snapshot {
	if g.current != nil {
		return g.current
	}
	g.current = newSnapshot(slices.Collect(maps.Values(g.members)))
	for i, m := range g.current.members {
		if node := c.members[cache.NewObjectName(nodeScope, m.backend.NodeName)]; node != nil && m.borrowsProviderID() {
			g.current.backends[i].ProviderID = node.backend.ProviderID
		}
	}
	return g.current
}
