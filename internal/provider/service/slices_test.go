package service

import (
	"fmt"
	"math/rand"
	"slices"
	"testing"
	"testing/quick"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// published is a Service's slices, changed only by the results of diffSlices.
type published struct {
	slices  []discoveryv1.EndpointSlice
	created int
}

// apply carries out the writes for these backends, and returns them with the groups.
func (p *published) apply(backends []provider.Backend) (sliceWrites, []group) {
	balancer := balancerOf(backends...)
	groups, _ := desiredGroups(balancer, settings{}, headless)
	writes := diffSlices(slices.Clone(p.slices), sliceTemplate(balancer.Ref, headless, nil), groups)
	for _, slice := range writes.create {
		p.created++
		slice.Name = fmt.Sprint(p.created)
		p.slices = append(p.slices, *slice)
	}
	for _, slice := range slices.Concat(writes.gainReady, writes.update) {
		*findByName(p.slices, slice.Name) = *slice
	}
	for _, slice := range writes.remove {
		p.slices = slices.DeleteFunc(p.slices, func(s discoveryv1.EndpointSlice) bool { return s.Name == slice.Name })
	}
	return writes, groups
}

func counts(writes sliceWrites) [4]int {
	return [4]int{len(writes.create), len(writes.gainReady), len(writes.update), len(writes.remove)}
}

func TestOnlyDifferencesAreWritten(t *testing.T) {
	type backends = []provider.Backend
	for name, test := range map[string]struct {
		change func(backends) backends
		// The slices that are created, that gain a ready endpoint, that change otherwise, and that go.
		want [4]int
	}{
		"nothing":            {func(b backends) backends { return b }, [4]int{}},
		"a weight":           {func(b backends) backends { b[7].Weight = 9; return b }, [4]int{}},
		"one drains":         {func(b backends) backends { b[7].State = provider.BackendDraining; return b }, [4]int{0, 0, 1, 0}},
		"one leaves":         {func(b backends) backends { return b[1:] }, [4]int{0, 0, 1, 0}},
		"one joins":          {func(backends) backends { return manyBackends(251) }, [4]int{0, 1, 0, 0}},
		"one is replaced":    {func(backends) backends { return manyBackends(251)[1:] }, [4]int{0, 1, 0, 0}},
		"one moves its port": {func(b backends) backends { b[7].Ports[0].Port++; return b }, [4]int{1, 0, 1, 0}},
		"all leave":          {func(backends) backends { return nil }, [4]int{0, 0, 0, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			var p published
			p.apply(manyBackends(250))
			if writes, _ := p.apply(test.change(manyBackends(250))); counts(writes) != test.want {
				t.Errorf("got %v writes, want %v", counts(writes), test.want)
			}
		})
	}
}

func TestAnyHistoryEndsWithEachEndpointOnce(t *testing.T) {
	var p published
	property := func(seed int64) bool {
		random := rand.New(rand.NewSource(seed))
		backends := slices.DeleteFunc(manyBackends(random.Intn(300)), func(provider.Backend) bool { return random.Intn(4) == 0 })
		for i := range backends {
			if random.Intn(10) == 0 {
				backends[i].State = provider.BackendNotReady
			}
			backends[i].Ports[0].Port += random.Int31n(20) / 19
		}
		_, want := p.apply(backends)
		total := 0
		for _, slice := range p.slices {
			if total += len(slice.Endpoints); len(slice.Endpoints) == 0 || len(slice.Endpoints) > maxSliceEndpoints {
				return false
			}
		}
		same := slices.EqualFunc(publishedGroups(p.slices), want, func(a, b group) bool { return equality.Semantic.DeepEqual(a.endpoints, b.endpoints) })
		again, _ := p.apply(backends)
		return same && total == len(backends) && counts(again) == [4]int{}
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 40, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}
