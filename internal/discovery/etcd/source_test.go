package etcd

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
)

// server is a fake etcd cluster of one member. It can give answers that a real one will not give on
// demand. test/e2e/controlplane uses real ones.
type server struct {
	etcdserverpb.UnimplementedClusterServer
	etcdserverpb.UnimplementedMaintenanceServer
	etcdserverpb.UnimplementedKVServer

	url  string
	stop func()
	// id is that of both the member and its cluster.
	id      atomic.Uint64
	readErr error
}

func startServer(t *testing.T, id uint64, readErr error) *server {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	rpc := grpc.NewServer()
	s := &server{url: "http://" + listener.Addr().String(), stop: rpc.Stop, readErr: readErr}
	s.id.Store(id)
	etcdserverpb.RegisterClusterServer(rpc, s)
	etcdserverpb.RegisterMaintenanceServer(rpc, s)
	etcdserverpb.RegisterKVServer(rpc, s)
	go func() { _ = rpc.Serve(listener) }()
	t.Cleanup(rpc.Stop)
	return s
}

func (s *server) header() *etcdserverpb.ResponseHeader {
	return &etcdserverpb.ResponseHeader{ClusterId: s.id.Load(), MemberId: s.id.Load()}
}

func (s *server) MemberList(context.Context, *etcdserverpb.MemberListRequest) (*etcdserverpb.MemberListResponse, error) {
	return &etcdserverpb.MemberListResponse{Header: s.header(), Members: []*etcdserverpb.Member{{ID: s.id.Load(), ClientURLs: []string{s.url}}}}, nil
}

func (s *server) Status(context.Context, *etcdserverpb.StatusRequest) (*etcdserverpb.StatusResponse, error) {
	return &etcdserverpb.StatusResponse{Header: s.header(), Version: "3.7.0"}, nil
}

func (s *server) Range(context.Context, *etcdserverpb.RangeRequest) (*etcdserverpb.RangeResponse, error) {
	return &etcdserverpb.RangeResponse{}, s.readErr
}

func seededWith(t *testing.T, s *server) *source {
	t.Helper()
	cluster, err := (&Options{Servers: []string{s.url}}).Complete()
	if err != nil {
		t.Fatal(err)
	}
	return newSource(cluster)
}

func expectList(t *testing.T, source *source, known []discovery.Member, want string) []discovery.Member {
	t.Helper()
	members, err := source.List(t.Context(), known)
	if err != nil || len(members) != 1 || members[0].Name != want {
		t.Fatalf("got %+v, %v; want %s", members, err, want)
	}
	return members
}

func TestReusedAddressIsNotTakenForTheCluster(t *testing.T) {
	seed, member := startServer(t, 1, nil), startServer(t, 1, nil)
	known := expectList(t, seededWith(t, member), nil, "etcd-1")
	source := seededWith(t, seed)
	expectList(t, source, known, "etcd-1")

	seed.id.Store(2)
	expectList(t, source, known, "etcd-1")

	// With the old cluster gone, the seed is believed, as after a restore.
	member.id.Store(3)
	expectList(t, source, known, "etcd-2")

	seed.stop()
	if members, err := source.List(t.Context(), known); err == nil || !strings.Contains(err.Error(), "now belongs to cluster 3") {
		t.Errorf("got %+v, %v", members, err)
	}
	checker := source.Checker(known[0])
	defer checker.Close()
	if _, err := checker.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "another member, etcd-3") {
		t.Errorf("the check returned %v", err)
	}
}

func TestHealthNeedsAQuorumButNoRights(t *testing.T) {
	for readErr, healthy := range map[error]bool{nil: true, rpctypes.ErrGRPCPermissionDenied: true, rpctypes.ErrGRPCUserEmpty: true, rpctypes.ErrGRPCNoLeader: false} {
		source := seededWith(t, startServer(t, 1, readErr))
		checker := source.Checker(expectList(t, source, nil, "etcd-1")[0])
		if version, err := checker.Check(t.Context()); version != "3.7.0" || (err == nil) != healthy {
			t.Errorf("when reads give %v, got %q and error %v", readErr, version, err)
		}
		checker.Close()
	}
}

func TestEditedAnnotationCannotRedirectAConnection(t *testing.T) {
	s := startServer(t, 1, nil)
	member := expectList(t, seededWith(t, s), nil, "etcd-1")[0]
	member.Annotations[annotationClientURL] = "https://elsewhere.example:1"
	if got, _ := targetOf(member); !got.address.IsLoopback() || got.port != uint16(member.Ports[0].Port) {
		t.Errorf("got %+v", got)
	}
}
