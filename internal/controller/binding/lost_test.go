package binding

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// BenchmarkMassExpiry asks about each of a binding's lost peers, and deletes those that are not kept, as
// the liveness controller does. The time for one peer should not grow with their number.
func BenchmarkMassExpiry(b *testing.B) {
	for _, survivor := range []bool{false, true} {
		for _, size := range []int{250, 1000, 4000} {
			b.Run(fmt.Sprintf("survivor=%t/peers=%d", survivor, size), func(b *testing.B) {
				for b.Loop() {
					b.StopTimer()
					c, lost := afterMassExpiry(size, survivor)
					b.StartTimer()
					for _, peer := range lost {
						if kept := c.KeepsLostPeer(peer); kept == survivor {
							b.Fatalf("%s is kept: %t", peer.Name, kept)
						} else if !kept {
							c.catalog.Put(cache.MetaObjectToName(peer), nil, time.Time{})
						}
					}
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*size), "ns/peer")
			})
		}
	}
}

// afterMassExpiry returns a controller with one binding, whose peers were lost an hour ago. With a survivor, none of them is kept.
func afterMassExpiry(size int, survivor bool) (c *Controller, lost []*v1alpha1.PeerEndpoint) {
	c = &Controller{catalog: membership.NewCatalog[*entry]()}
	c.started.Store(true)
	e := &entry{key: cache.NewObjectName("ns", "web"), binding: newBinding("web"), history: &plan.History{}}
	e.group = c.switchGroup(e, nil, &e.binding.Spec)
	put := func(peer *v1alpha1.PeerEndpoint) {
		c.catalog.Put(cache.MetaObjectToName(peer), membership.ForPeer(peer), time.Time{})
	}
	hourAgo := metav1.NewTime(time.Now().Add(-time.Hour))
	for n := range size {
		peer := become(newPeer(fmt.Sprint("p", n), "0"), v1alpha1.ReasonLeaseExpired)
		peer.Status.Conditions[0].LastTransitionTime = hourAgo
		put(peer)
		lost = append(lost, peer)
	}
	if survivor {
		put(newPeer("survivor", "0"))
	}
	*e.history = c.chooseBackends(e, e.group, &e.binding.Spec, time.Now()).History
	return c, lost
}
