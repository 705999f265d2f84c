package lease

import (
	"context"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// strandedFollower answers nothing, like an etcd member that has forwarded the calls to a lost leader.
type strandedFollower struct {
	etcdserverpb.UnimplementedLeaseServer
	patience chan time.Duration
}

func (strandedFollower) LeaseKeepAlive(stream etcdserverpb.Lease_LeaseKeepAliveServer) error {
	<-stream.Context().Done()
	return stream.Context().Err()
}

func (f strandedFollower) LeaseTimeToLive(ctx context.Context, _ *etcdserverpb.LeaseTimeToLiveRequest) (*etcdserverpb.LeaseTimeToLiveResponse, error) {
	deadline, _ := ctx.Deadline()
	f.patience <- time.Until(deadline)
	<-ctx.Done()
	return nil, ctx.Err()
}

// etcd's next leader gives a lease only its TTL and a second, and the holder must get another try in that time.
func TestARenewalDoesNotWaitLongForALostEtcdLeader(t *testing.T) {
	etcd := strandedFollower{patience: make(chan time.Duration, 1)}
	store := storeOn(t, etcd)
	if renewed, err := store.Renew(t.Context(), "uid", "record", 2*time.Second); renewed || err == nil {
		t.Errorf("got %v, %v, want an error", renewed, err)
	}
	if patience := <-etcd.patience; patience > renewTimeout {
		t.Errorf("after the keep-alive, it would wait another %v", patience)
	}
}
