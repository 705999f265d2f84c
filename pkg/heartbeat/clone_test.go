package heartbeat

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestWhenAMachineMayRegister(t *testing.T) {
	const own, other = "192.0.2.1", "192.0.2.2"
	peer := func(address string, generation int64, record *v1alpha1.LeaseRecord) *v1alpha1.PeerEndpoint {
		stored := testPeer()
		stored.Generation, stored.Spec.Addresses, stored.Status.Lease = generation, []string{address}, record
		return stored
	}
	held, ended := &v1alpha1.LeaseRecord{Holder: "other"}, &v1alpha1.LeaseRecord{Holder: "other", EndTime: &metav1.MicroTime{}}
	type step struct {
		second int64
		stored *v1alpha1.PeerEndpoint
		want   verdict
	}
	for name, test := range map[string]struct {
		displaced bool
		steps     []step
	}{
		"a new peer":                        {steps: []step{{0, nil, mayRegister}}},
		"a restart":                         {steps: []step{{0, peer(own, 1, held), mayRegister}}},
		"a new address while it is running": {steps: []step{{0, peer(other, 1, &v1alpha1.LeaseRecord{Holder: "own"}), mayRegister}}},
		"a new address after a reboot":      {steps: []step{{0, peer(other, 1, ended), vacantTooBriefly}, {3, peer(other, 1, ended), mayRegister}}},
		"the other has only registered":     {steps: []step{{0, peer(other, 1, nil), vacantTooBriefly}, {1, peer(other, 1, held), heldByOther}}},
		"a third registers meanwhile":       {steps: []step{{0, peer(other, 1, ended), vacantTooBriefly}, {3, peer("192.0.2.3", 2, ended), vacantTooBriefly}}},
		"the other's object is deleted":     {steps: []step{{0, peer(other, 1, held), heldByOther}, {1, nil, vacantTooBriefly}, {11, nil, mayRegister}}},
		"displaced at the same address":     {displaced: true, steps: []step{{0, peer(own, 1, held), heldByOther}}},
		"the other restarts, and then goes": {steps: []step{
			{0, peer(other, 1, held), heldByOther}, {1, peer(other, 1, ended), vacantTooBriefly}, {10, peer(other, 1, ended), vacantTooBriefly},
			{11, peer(other, 1, held), heldByOther}, {12, peer(other, 1, ended), vacantTooBriefly}, {22, peer(other, 1, ended), mayRegister},
		}},
	} {
		c := claim{holder: "own", displaced: test.displaced}
		for _, step := range test.steps {
			if got := c.judge(step.stored, []string{own}, time.Unix(step.second, 0)); got != step.want {
				t.Errorf("%s: at %d s the verdict is %d, want %d", name, step.second, got, step.want)
			}
		}
	}
}
