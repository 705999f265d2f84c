package membership

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestCatalogAgreesWithMatchingEverything(t *testing.T) {
	selectors := []string{"", "a=0", "a=1,b=0", "a in (0,1)", "a in (1)", "a!=0", "b", "!b", "a=0,b notin (1)"}
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		scope := func() string { return fmt.Sprint("ns", random.IntN(2)) }
		c, joined := NewCatalog[*int](), map[*int]*Group[*int]{}
		for range 200 {
			before := map[*Group[*int]][]provider.Backend{}
			for _, g := range joined {
				before[g] = c.Snapshot(g).Backends
			}
			name := cache.NewObjectName(scope(), fmt.Sprint("p", random.IntN(6)))
			var changed sets.Set[*Group[*int]]
			switch random.IntN(6) {
			case 0:
				selector, _ := labels.Parse(selectors[random.IntN(len(selectors))])
				user := new(int)
				joined[user] = c.Join(user, scope(), selector)
			case 1:
				for user, g := range joined {
					c.Leave(user, g)
					delete(joined, user)
					break
				}
			case 2:
				changed = c.Put(name, nil, time.Time{})
			default:
				set := labels.Set{"a": fmt.Sprint(random.IntN(3)), "b": fmt.Sprint(random.IntN(2))}
				delete(set, []string{"a", "b", "", ""}[random.IntN(4)])
				backend := provider.Backend{Name: name.Name, Weight: random.Int32N(2), Addresses: convert.Addresses([]string{fmt.Sprint("192.0.2.", random.IntN(3))})}
				changed = c.Put(name, &Member{labels: set, excluded: random.IntN(9) == 0, Backend: backend, Liveness: Liveness{Signal: Signal(random.IntN(3))}}, time.Time{})
			}

			for _, g := range joined {
				var members []*Member
				for _, key := range slices.SortedFunc(maps.Keys(c.members), func(a, b cache.ObjectName) int { return int(a.Name[1]) - int(b.Name[1]) }) {
					if m := c.members[key]; key.Namespace == g.key.scope && !m.excluded && g.selector.Matches(m.labels) {
						members = append(members, m)
					}
				}
				fresh := NewSnapshot(members)
				if got := c.Snapshot(g).SharingAddresses(); !slices.Equal(got, fresh.SharingAddresses()) || g.Heard() != fresh.Heard {
					t.Fatalf("seed %d: in %v, %v share addresses and heard is %t; want %v and %t", seed, g.key, got, g.Heard(), fresh.SharingAddresses(), fresh.Heard)
				}
				want := fresh.Backends
				if got := c.Snapshot(g).Backends; !SameBackends(got, want) {
					t.Fatalf("seed %d: %v has %v, want %v", seed, g.key, got, want)
				}
				if was, existed := before[g]; existed && !SameBackends(was, want) && !changed.Has(g) {
					t.Fatalf("seed %d: %v changed unannounced", seed, g.key)
				}
			}
		}
		for user, g := range joined {
			c.Leave(user, g)
		}
		for name := range c.members {
			c.Put(name, nil, time.Time{})
		}
		if left := len(c.labelled) + len(c.groups) + len(c.anchored) + len(c.onNode); left > 0 {
			t.Fatalf("seed %d: %d index entries outlived what they index", seed, left)
		}
	}
}

func TestAPeerTakesItsNodesProviderID(t *testing.T) {
	c := NewCatalog[*int]()
	g := c.Join(new(int), "ns", labels.Everything())
	c.Put(cache.NewObjectName("ns", "p"), &Member{Backend: provider.Backend{Name: "p", NodeName: "n"}}, time.Time{})
	node := func() *Member {
		return &Member{excluded: true, Backend: provider.Backend{Name: "n", Node: true, ProviderID: "cloud://1"}}
	}
	if changed := c.Put(cache.NewObjectName(NodeScope, "n"), node(), time.Time{}); !changed.Has(g) || c.Snapshot(g).Backends[0].ProviderID != "cloud://1" {
		t.Errorf("the backends are %+v", c.Snapshot(g).Backends)
	}
	if changed := c.Put(cache.NewObjectName(NodeScope, "n"), node(), time.Time{}); len(changed) > 0 {
		t.Error("an update that changed nothing had an effect")
	}
}

func TestAUserStaysInAGroupUntilEachJoinIsUndone(t *testing.T) {
	c := NewCatalog[string]()
	g := c.Join("web", "ns", labels.Everything())
	c.Leave("web", c.Join("web", "ns", labels.Everything()))
	if changed := c.Put(cache.NewObjectName("ns", "p"), &Member{}, time.Time{}); !changed.Has(g) || len(g.Users) != 1 {
		t.Errorf("the users are %v, and the groups that changed are %v", g.Users, changed)
	}
	if c.Leave("web", g); len(c.groups) > 0 {
		t.Error("a group outlived its last user")
	}
}
