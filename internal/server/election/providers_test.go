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
	property := func(ownBits, rivalBits, namedBits uint8) bool {
		own, r, named := subset(ownBits), rival{subset(rivalBits)}, subset(namedBits)
		before, after := named.Intersection(own), named.Intersection(r.providers)
		handsOver := r.gainOver(own, ProviderUse{Named: named}).Len() > 0
		return handsOver == (after.IsSuperset(before) && after.Len() > before.Len())
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}
