package lease

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

const (
	// stallTime is when a keep-alive is taken to be for a lease that has lapsed, and that etcd has yet to revoke.
	stallTime = 50 * time.Millisecond
	// maxStalled is how many of those may wait without holding up the keep-alives of live leases.
	maxStalled = 3 * maxCallsInFlight
)

// keepAliveStream is a gRPC stream that is reused between keep-alives, because opening one costs
// several times as much as using it. It carries one keep-alive at a time: etcd answers in order, so
// the slow answer for a lapsed lease would delay all those behind it.
type keepAliveStream struct {
	ctx   context.Context
	close context.CancelFunc
	// rpc is nil until the first use.
	rpc etcdserverpb.Lease_LeaseKeepAliveClient
}

// keepAliveInTurn is keepAlive once a slot is free. The timeout does not include that wait.
func (s *Store) keepAliveInTurn(ctx context.Context, id clientv3.LeaseID, timeout time.Duration) (term uint64, err error) {
	select {
	case s.renewing <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	returned := make(chan struct{})
	stall := time.AfterFunc(stallTime, func() {
		select {
		case s.stalled <- struct{}{}:
			<-s.renewing
			<-returned
			<-s.stalled
		case <-returned:
			<-s.renewing
		}
	})
	defer func() {
		close(returned)
		if stall.Stop() {
			<-s.renewing
		}
	}()
	return s.keepAlive(ctx, id)
}

// keepAlive renews one etcd lease, like clientv3's KeepAliveOnce but on a pooled stream.
// It returns the Raft term of the member that answered.
func (s *Store) keepAlive(ctx context.Context, id clientv3.LeaseID) (term uint64, err error) {
	var stream *keepAliveStream
	select {
	case stream = <-s.idleStreams:
	default:
		stream = &keepAliveStream{}
		stream.ctx, stream.close = context.WithCancel(s.client.Ctx())
	}
	// If the caller gives up, close the stream. Otherwise its next user would get the response to
	// this request.
	stopClosing := context.AfterFunc(ctx, stream.close)
	answer, err := stream.exchange(s.client, id)
	if stopClosing() && err == nil {
		s.idleStreams <- stream
	} else {
		stream.close()
	}

	switch {
	case err == nil && answer.TTL > 0:
		return answer.Header.GetRaftTerm(), nil
	case err == nil:
		return 0, rpctypes.ErrLeaseNotFound
	case ctx.Err() != nil:
		return 0, ctx.Err()
	}
	// The stream broke, as when its etcd member stops. Fall back to clientv3, which knows which
	// errors to retry.
	retried, err := s.client.KeepAliveOnce(ctx, id)
	if err != nil {
		return 0, err
	}
	return retried.GetRaftTerm(), nil
}

func (k *keepAliveStream) exchange(client *clientv3.Client, id clientv3.LeaseID) (_ *etcdserverpb.LeaseKeepAliveResponse, err error) {
	if k.rpc == nil {
		if k.rpc, err = clientv3.RetryLeaseClient(client).LeaseKeepAlive(k.ctx, grpc.WaitForReady(true)); err != nil {
			return nil, err
		}
	}
	if err := k.rpc.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: int64(id)}); err != nil {
		return nil, err
	}
	return k.rpc.Recv()
}
