package lease

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// termEtcd renews every lease, as an etcd leader does until it learns that it was replaced.
type termEtcd struct {
	etcdserverpb.UnimplementedLeaseServer
	etcdserverpb.UnimplementedKVServer
	// readTerm is 0 if reads get no answer, as without a majority.
	keepAliveTerm, readTerm uint64
	reads                   atomic.Int32
}

func (e *termEtcd) LeaseKeepAlive(stream etcdserverpb.Lease_LeaseKeepAliveServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&etcdserverpb.LeaseKeepAliveResponse{Header: &etcdserverpb.ResponseHeader{RaftTerm: e.keepAliveTerm}, ID: request.ID, TTL: 15})
		}
		if err != nil {
			return err
		}
	}
}

func (e *termEtcd) Range(ctx context.Context, request *etcdserverpb.RangeRequest) (*etcdserverpb.RangeResponse, error) {
	e.reads.Add(1)
	if e.readTerm == 0 && !request.Serializable {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return &etcdserverpb.RangeResponse{Header: &etcdserverpb.ResponseHeader{RaftTerm: e.readTerm}}, nil
}

func TestOnlyEtcdsCurrentLeaderRenewsALease(t *testing.T) {
	for name, c := range map[string]struct {
		keepAliveTerm, readTerm uint64
		want                    bool
	}{
		"the leader answers":                  {5, 5, true},
		"a newer leader answers":              {6, 5, true},
		"the leader is cut off from the rest": {5, 0, false},
		"the rest have elected another":       {5, 6, false},
	} {
		t.Run(name, func(t *testing.T) {
			store := storeOn(t, &termEtcd{keepAliveTerm: c.keepAliveTerm, readTerm: c.readTerm})
			// Without an error, false would mean that the lease has ended.
			if renewed, err := store.Renew(t.Context(), "uid", "record", 15*time.Second); renewed != c.want || (err == nil) != c.want {
				t.Errorf("got %v, %v, want %v", renewed, err, c.want)
			}
		})
	}
}

func TestOneReadConfirmsTheLeaderForAShortTime(t *testing.T) {
	etcd := &termEtcd{readTerm: 5}
	store := storeOn(t, etcd)
	expectReads := func(sent time.Time, want int32) {
		t.Helper()
		if err := store.checkLeader(t.Context(), 5, sent); err != nil || etcd.reads.Load() != want {
			t.Fatalf("got %v after %d reads, want success after %d", err, etcd.reads.Load(), want)
		}
	}
	expectReads(time.Now(), 1)
	since := store.leader.Load().since
	expectReads(since.Add(leaderTrustTime-1), 1)
	expectReads(since.Add(leaderTrustTime), 2)
}
