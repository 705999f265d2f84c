package lease

import (
	"context"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// keepAliveStream is kept between keep-alives, since opening one costs several
// times what using it does. It carries one at a time: etcd answers in order, so
// the keep-alive of a lapsed lease would hold up those behind it.
type keepAliveStream struct {
	ctx   context.Context
	close context.CancelFunc
	// rpc is nil until the first use.
	rpc etcdserverpb.Lease_LeaseKeepAliveClient
}

// keepAlive renews one etcd lease, as the client's KeepAliveOnce does.
func (s *Store) keepAlive(ctx context.Context, id clientv3.LeaseID) error {
	var stream *keepAliveStream
	select {
	case stream = <-s.idleStreams:
	default:
		stream = &keepAliveStream{}
		stream.ctx, stream.close = context.WithCancel(s.client.Ctx())
	}
	keepOpen := context.AfterFunc(ctx, stream.close)
	answer, err := stream.exchange(s.client, id)
	if keepOpen() && err == nil {
		s.idleStreams <- stream
	} else {
		stream.close()
	}

	switch {
	case err == nil && answer.TTL > 0:
		return nil
	case err == nil:
		return rpctypes.ErrLeaseNotFound
	case ctx.Err() != nil:
		return ctx.Err()
	}
	// The stream's member has gone. The client knows which errors are worth another try.
	_, err = s.client.KeepAliveOnce(ctx, id)
	return err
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
