package peerproxy

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestALiveReplicaIsRememberedForOneLeaseAfterDeletion(t *testing.T) {
	newPeer := func(name string, ready metav1.ConditionStatus) *v1alpha1.PeerEndpoint {
		return &v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       v1alpha1.PeerEndpointSpec{Lease: &v1alpha1.LeasePolicy{DurationSeconds: 15}},
			Status:     v1alpha1.PeerEndpointStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: ready}}},
		}
	}
	known := replicaMemory{}
	known.update([]*v1alpha1.PeerEndpoint{newPeer("live", metav1.ConditionTrue), newPeer("dead", metav1.ConditionFalse)}, time.Unix(0, 0))
	for _, now := range []int64{100, 114} {
		if peers, recheck := known.update(nil, time.Unix(now, 0)); len(peers) != 1 || peers[0].Name != "live" || recheck == nil {
			t.Errorf("at %d the replicas are %v", now, peers)
		}
	}
	if peers, _ := known.update(nil, time.Unix(115, 0)); len(peers)+len(known) > 0 {
		t.Errorf("after a lease the replicas are %v", peers)
	}
}
