package election

import (
	"math/rand"
	"strings"
	"testing"
	"testing/quick"

	"k8s.io/apimachinery/pkg/util/sets"
)

func names(list string) sets.Set[string] { return sets.New(strings.Fields(list)...) }

func TestWhenARivalWouldServeMoreBindings(t *testing.T) {
	const unpublished = "?"
	for name, test := range map[string]struct{ own, rival, named, applied, want string }{
		"it has one that is in use":           {"a", "a b", "a b", "", "b"},
		"it has one that is not in use":       {"a", "a b", "a", "a", ""},
		"it lacks one that is not in use":     {"a", "b", "b", "", "b"},
		"each has one that is in use":         {"a", "b", "a b", "a b", ""},
		"neither has it":                      {"a", "a b", "c", "c", ""},
		"an old one may have run a binding":   {"a", unpublished, "a b", "b", "b"},
		"an old one, and a misspelt provider": {"a", unpublished, "a b", "a", ""},
	} {
		var r rival
		if test.rival != unpublished {
			r.providers = names(test.rival)
		}
		if got := r.gainOver(names(test.own), ProviderUse{Named: names(test.named), Applied: names(test.applied)}); !got.Equal(names(test.want)) {
			t.Errorf("%s: it gains %v, want %q", name, sets.List(got), test.want)
		}
	}
}

func TestEveryReplicaButAReleasedOneHasEveryLBProvider(t *testing.T) {
	const released = "?"
	// All providers are named and applied. e is an LBProvider in some form.
	for name, test := range map[string]struct{ own, rival, used, objects, joined, want string }{
		"the rival still has it in its file":        {"a", "a e", "a e", "e", "e", ""},
		"it is still a mirror":                      {"a", "a e", "a e", "", "", "e"},
		"it has no hosts, and the rival's file has": {"a", "a e", "a e", "e", "", "e"},
		"only this replica has it in its file":      {"e", "b", "b e", "e", "e", "b"},
		"a released rival lacks it":                 {"a", released, "a e", "e", "e", ""},
		"a released rival, and it has no hosts":     {"a", released, "a e", "e", "", ""},
		"a released rival would gain one, and lose": {"a", released, "b e", "e", "e", ""},
		"a released rival, and it is not in use":    {"a", released, "b", "e", "e", "b"},
	} {
		var r rival
		if test.rival != released {
			r.providers = names(test.rival)
		}
		use := ProviderUse{Named: names(test.used), Applied: names(test.used), Objects: names(test.objects), Joined: names(test.joined)}
		if got := r.gainOver(names(test.own), use); !got.Equal(names(test.want)) {
			t.Errorf("%s: it gains %v, want %q", name, sets.List(got), test.want)
		}
	}
}

// The number of providers in service is bounded, so the handovers end.
func TestEveryHandoverPutsMoreProvidersIntoService(t *testing.T) {
	subset := func(bits uint8) sets.Set[string] {
		set := sets.New[string]()
		for i, name := range []string{"a", "b", "c", "d"} {
			if bits>>i&1 == 1 {
				set.Insert(name)
			}
		}
		return set
	}
	property := func(ownBits, rivalBits, namedBits, joinedBits uint8) bool {
		own, r, named := subset(ownBits), rival{subset(rivalBits)}, subset(namedBits)
		joined := subset(joinedBits)
		before, after := named.Intersection(own.Union(joined)), named.Intersection(r.providers.Union(joined))
		handsOver := r.gainOver(own, ProviderUse{Named: named, Objects: joined, Joined: joined}).Len() > 0
		return handsOver == (after.IsSuperset(before) && after.Len() > before.Len())
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}
