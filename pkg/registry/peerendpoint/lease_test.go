package peerendpoint

import (
	"context"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// laggingCache has one peer, of which the watch cache may have an older version than etcd.
type laggingCache struct {
	rest.Patcher
	Leases
	cached, stored *peering.PeerEndpoint
	etcdReads      int
}

func (c *laggingCache) Get(_ context.Context, _ string, options *metav1.GetOptions) (runtime.Object, error) {
	if options.ResourceVersion == "0" {
		return c.cached, nil
	}
	c.etcdReads++
	return c.stored, nil
}

func (c *laggingCache) IsCurrent(_ context.Context, peer metav1.Object) bool {
	return peer.GetResourceVersion() == c.stored.ResourceVersion
}

func (*laggingCache) Renew(context.Context, types.UID, string, time.Duration) (bool, error) {
	return true, nil
}

func TestAStreamResumesFromTheCacheOnlyIfThatIsCurrent(t *testing.T) {
	heldBy := func(holder, version string) *peering.PeerEndpoint {
		return &peering.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Name: "a", ResourceVersion: version},
			Spec:       peering.PeerEndpointSpec{Lease: &peering.LeasePolicy{DurationSeconds: 2}},
			Status:     peering.PeerEndpointStatus{Lease: nextRecord(nil, peering.PeerLeaseSpec{Holder: holder, State: peering.LeaseStateReady}, time.Now())},
		}
	}
	for name, c := range map[string]struct {
		cached, stored *peering.PeerEndpoint
		etcdReads      int
		conflict       bool
	}{
		"current":                       {heldBy("me", "1"), heldBy("me", "1"), 0, false},
		"stale, and still ours":         {heldBy("me", "1"), heldBy("me", "2"), 1, false},
		"stale, and taken over":         {heldBy("me", "1"), heldBy("other", "2"), 1, true},
		"stale, and from before we won": {heldBy("other", "1"), heldBy("me", "2"), 1, false},
	} {
		storage := &laggingCache{cached: c.cached, stored: c.stored}
		leases := &leaseREST{peers: storage, damper: newDamper(clock.RealClock{}), pacer: unpaced{}}
		_, _, err := leases.CreateOnStream(t.Context(), "a", peering.PeerLeaseSpec{Holder: "me", State: peering.LeaseStateReady}, storage)
		if storage.etcdReads != c.etcdReads || apierrors.IsConflict(err) != c.conflict || err != nil && !c.conflict {
			t.Errorf("%s: got %v after %d reads from etcd; want %d reads, and a conflict: %v", name, err, storage.etcdReads, c.etcdReads, c.conflict)
		}
	}
}
