package drain

import (
	"maps"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func TestTheIndexAgreesWithAWalkOfAllTrackers(t *testing.T) {
	web := &metav1.LabelSelector{MatchLabels: map[string]string{"app": "web"}}
	specs := []*v1alpha1.LBBindingSpec{{PeerSelector: web}, {PeerSelector: &metav1.LabelSelector{}}, {NodeSelector: web}}
	peers := []string{"a", "b", "c", "d"}
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		index, trackers := NewIndex(), map[cache.ObjectName]*Tracker{}
		for second := 0; second < 1500; second += random.IntN(10) {
			key, spec, now := cache.NewObjectName(pick(random, "one", "two"), pick(random, "x", "y", "z")), pick(random, specs...), at(second)
			switch tracker, n := trackers[key], random.IntN(12); {
			case tracker == nil:
				trackers[key] = new(NewTracker(&v1alpha1.LBBinding{
					ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}, Spec: *spec,
					Status: v1alpha1.LBBindingStatus{Backends: &v1alpha1.BackendCounts{Draining: random.Int32N(3)}},
				}, pick(random, true, false), pick(random, true, false)))
				index.Add(trackers[key])
			case n == 0:
				index.Remove(tracker)
				delete(trackers, key)
			case n == 1:
				tracker.NoBalancer()
			case n == 2:
				tracker.CannotApply()
			default:
				p := &plan.Plan{Source: spec, Spec: provider.Spec{DrainTimeoutSeconds: new(pick[int32](random, 0, 10, 60, 300))}}
				for _, name := range peers {
					if state := pick(random, "", "", provider.BackendReady, provider.BackendDraining); state != "" {
						p.Backends = append(p.Backends, provider.Backend{Name: name, State: state, Node: spec.NodeSelector != nil})
					}
				}
				// Otherwise the provider fails.
				if tracker.Sending(p.Backends); n > 4 {
					tracker.Applied(&plan.Applied{Plan: p, Adopted: n == 5}, now)
				}
			}

			d := draining(pick(random, true, false), "")
			d.peer.Namespace, d.peer.Name = pick(random, "one", "two"), pick(random, peers...)
			d.condition.LastTransitionTime = metav1.NewTime(at(second - random.IntN(100)))
			got, want := map[cache.ObjectName]Progress{}, map[cache.ObjectName]Progress{}
			for key, p := range index.Unfinished(d, now) {
				if _, twice := got[key]; twice {
					t.Fatalf("seed %d, second %d: %s comes twice", seed, second, key)
				}
				got[key] = p
			}
			for key, tracker := range trackers {
				if p := tracker.ProgressOf(d); key.Namespace == d.peer.Namespace && !p.Over(now) {
					want[key] = p
				}
			}
			if !maps.Equal(got, want) {
				t.Fatalf("seed %d, second %d:\n got %+v\nwant %+v", seed, second, got, want)
			}
		}
		for _, tracker := range trackers {
			index.Remove(tracker)
		}
		if !reflect.DeepEqual(index, NewIndex()) {
			t.Fatalf("seed %d: the index still has %+v", seed, index)
		}
	}
}

func TestAnInheritedBalancerLeavesTheIndexAfterItsDrainTimeout(t *testing.T) {
	spec := &v1alpha1.LBBindingSpec{PeerSelector: &metav1.LabelSelector{}}
	index, tracker := NewIndex(), NewTracker(&v1alpha1.LBBinding{Spec: *spec}, true, true)
	index.Add(&tracker)
	tracker.Applied(&plan.Applied{Plan: &plan.Plan{Source: spec}}, at(100))
	for elapsed, want := range []int{1, 0} {
		now := at(100).Add(provider.DefaultDrainTimeout * time.Duration(elapsed))
		if got := maps.Collect(index.Unfinished(draining(true, ""), now)); len(got) != want || len(index.inherited) != want {
			t.Errorf("after %d timeouts the drain waits for %v, and the index has %v", elapsed, got, index.inherited)
		}
	}
}
