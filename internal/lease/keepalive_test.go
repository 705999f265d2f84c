package lease

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/metrics"
)

const (
	liveLease clientv3.LeaseID = iota + 1
	endedLease
	slowLease
	streamEndingLease
	lapsedLease
)

// faultyEtcd answers for slowLease only after its caller has given up, and ends the stream after it
// has answered for streamEndingLease. It never answers for lapsedLease.
type faultyEtcd struct {
	etcdserverpb.UnimplementedLeaseServer
	streams      atomic.Int32
	cancelCaller context.CancelFunc
	callerGone   chan struct{}
}

func (e *faultyEtcd) LeaseKeepAlive(stream etcdserverpb.Lease_LeaseKeepAliveServer) error {
	e.streams.Add(1)
	for {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		id, answer := clientv3.LeaseID(request.ID), &etcdserverpb.LeaseKeepAliveResponse{ID: request.ID, TTL: 15}
		switch id {
		case endedLease:
			answer.TTL = 0
		case lapsedLease:
			<-stream.Context().Done()
		case slowLease:
			e.cancelCaller()
			<-e.callerGone
		}
		if err := stream.Send(answer); err != nil || id == streamEndingLease {
			return err
		}
	}
}

func storeOn(t *testing.T, etcd etcdserverpb.LeaseServer) *Store {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	etcdserverpb.RegisterLeaseServer(server, etcd)
	if keys, ok := etcd.(etcdserverpb.KVServer); ok {
		etcdserverpb.RegisterKVServer(server, keys)
	}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{listener.Addr().String()}, Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return NewStore(client, "/", metrics.NewKubeRegistry().MustRegister)
}

func TestKeepAlivesShareAStreamButNeverAnAnswer(t *testing.T) {
	impatient, cancelCaller := context.WithCancel(t.Context())
	defer cancelCaller()
	etcd := &faultyEtcd{cancelCaller: cancelCaller, callerGone: make(chan struct{})}
	store := storeOn(t, etcd)
	expect := func(ctx context.Context, id clientv3.LeaseID, want error, streams int32) {
		t.Helper()
		if _, err := store.keepAlive(ctx, id); !errors.Is(err, want) || etcd.streams.Load() != streams {
			t.Fatalf("got %v after %d streams, want %v after %d", err, etcd.streams.Load(), want, streams)
		}
	}
	expect(t.Context(), liveLease, nil, 1)
	expect(t.Context(), endedLease, rpctypes.ErrLeaseNotFound, 1)
	expect(impatient, slowLease, context.Canceled, 1)
	close(etcd.callerGone)
	expect(t.Context(), endedLease, rpctypes.ErrLeaseNotFound, 2)
	expect(t.Context(), streamEndingLease, nil, 2)
	expect(t.Context(), liveLease, nil, 3)
}

func TestLapsedLeasesDoNotHoldUpALiveOne(t *testing.T) {
	etcd := &faultyEtcd{}
	store := storeOn(t, etcd)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	await := func(what string, done func() bool) {
		t.Helper()
		if wait.PollUntilContextTimeout(t.Context(), time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) { return done(), nil }) != nil {
			t.Fatal("timed out waiting for", what)
		}
	}
	var lapsed sync.WaitGroup
	for range maxStalled {
		lapsed.Go(func() { _, _ = store.keepAliveInTurn(ctx, lapsedLease, time.Hour) })
	}
	await("the lapsed leases to reach etcd", func() bool { return etcd.streams.Load() == maxStalled })
	if _, err := store.keepAliveInTurn(ctx, liveLease, time.Hour); err != nil {
		t.Error(err)
	}
	cancel()
	lapsed.Wait()
	await("every slot to be free", func() bool { return len(store.renewing)+len(store.stalled) == 0 })
}
