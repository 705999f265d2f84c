package binding

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestCatalogAgreesWithMatchingEverything(t *testing.T) {
	selectors := []string{"", "a=0", "a=1,b=0", "a in (0,1)", "a in (1)", "a!=0", "b", "!b", "a=0,b notin (1)"}
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		scope := func() string { return fmt.Sprint("ns", random.IntN(2)) }
		c, joined := newCatalog(), map[*entry]*group{}
		for range 200 {
			before := map[*group][]provider.Backend{}
			for _, g := range joined {
				before[g] = c.snapshot(g).backends
			}
			name := cache.NewObjectName(scope(), fmt.Sprint("p", random.IntN(6)))
			var changed sets.Set[*group]
			switch random.IntN(6) {
			case 0:
				selector, _ := labels.Parse(selectors[random.IntN(len(selectors))])
				user := &entry{}
				joined[user] = c.join(user, scope(), selector)
			case 1:
				for user, g := range joined {
					c.leave(user, g)
					delete(joined, user)
					break
				}
			case 2:
				changed = c.put(name, nil)
			default:
				set := labels.Set{"a": fmt.Sprint(random.IntN(3)), "b": fmt.Sprint(random.IntN(2))}
				delete(set, []string{"a", "b", "", ""}[random.IntN(4)])
				changed = c.put(name, &member{labels: set, excluded: random.IntN(9) == 0, backend: provider.Backend{Name: name.Name, Weight: random.Int32N(2)}})
			}

			for _, g := range joined {
				var want []provider.Backend
				for _, key := range slices.SortedFunc(maps.Keys(c.members), func(a, b cache.ObjectName) int { return int(a.Name[1]) - int(b.Name[1]) }) {
					if m := c.members[key]; key.Namespace == g.key.scope && !m.excluded && g.selector.Matches(m.labels) {
						want = append(want, m.backend)
					}
				}
				if got := c.snapshot(g).backends; !sameBackends(got, want) {
					t.Fatalf("seed %d: %v has %v, want %v", seed, g.key, got, want)
				}
				if was, existed := before[g]; existed && !sameBackends(was, want) && !changed.Has(g) {
					t.Fatalf("seed %d: %v changed unannounced", seed, g.key)
				}
			}
		}
		for user, g := range joined {
			c.leave(user, g)
		}
		for name := range c.members {
			c.put(name, nil)
		}
		if left := len(c.labelled) + len(c.groups) + len(c.anchored) + len(c.onNode); left > 0 {
			t.Fatalf("seed %d: %d index entries outlived what they index", seed, left)
		}
	}
}

func TestAPeerTakesItsNodesProviderID(t *testing.T) {
	c := newCatalog()
	g := c.join(&entry{}, "ns", labels.Everything())
	c.put(cache.NewObjectName("ns", "p"), &member{backend: provider.Backend{Name: "p", NodeName: "n"}})
	node := func() *member {
		return &member{excluded: true, backend: provider.Backend{Name: "n", Node: true, ProviderID: "cloud://1"}}
	}
	if changed := c.put(cache.NewObjectName(nodeScope, "n"), node()); !changed.Has(g) || c.snapshot(g).backends[0].ProviderID != "cloud://1" {
		t.Errorf("the backends are %+v", c.snapshot(g).backends)
	}
	if changed := c.put(cache.NewObjectName(nodeScope, "n"), node()); len(changed) > 0 {
		t.Error("an update that changed nothing had an effect")
	}
}
