package peerproxy

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// replicaMemory remembers, for one lease duration, a replica whose PeerEndpoint was deleted while
// it was Ready. The replica will register again at its next heartbeat, and until then the resources
// that only it serves must not be 404.
type replicaMemory map[string]rememberedReplica

type rememberedReplica struct {
	peer *v1alpha1.PeerEndpoint
	// until is zero while the PeerEndpoint exists.
	until time.Time
}

// update returns the stored replicas and the remembered ones. If any are remembered, recheck fires
// when update should be called again.
func (r replicaMemory) update(stored []*v1alpha1.PeerEndpoint, now time.Time) (peers []*v1alpha1.PeerEndpoint, recheck <-chan time.Time) {
	peers = stored
	for name, entry := range r {
		if slices.ContainsFunc(stored, func(peer *v1alpha1.PeerEndpoint) bool { return peer.Name == name }) {
			continue
		}
		if lease := entry.peer.Spec.Lease; entry.until.IsZero() && lease != nil && meta.IsStatusConditionTrue(entry.peer.Status.Conditions, v1alpha1.ConditionReady) {
			entry.until = now.Add(time.Duration(lease.DurationSeconds) * time.Second)
		}
		if now.Before(entry.until) {
			r[name], peers, recheck = entry, append(slices.Clip(peers), entry.peer), time.After(time.Second)
		} else {
			delete(r, name)
		}
	}
	for _, peer := range stored {
		r[peer.Name] = rememberedReplica{peer: peer}
	}
	return peers, recheck
}
