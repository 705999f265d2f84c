package lease

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/component-base/metrics"
)

func TestKeysAndLeaseIDsMatchThoseOfEarlierReleases(t *testing.T) {
	store := NewStore(nil, "/registry/leases", metrics.NewKubeRegistry().MustRegister)
	if got, want := store.key("uid", "tenure"), "/registry/leases/uid/tenure"; got != want {
		t.Errorf("the key is %s, want %s", got, want)
	}
	if got, want := store.leaseID("uid", "tenure", 15*time.Second), clientv3.LeaseID(5892071575633985973); got != want {
		t.Errorf("the ID is %d, want %d: a new replica could not renew what an old one granted", got, want)
	}
}
