package lease

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startEtcd returns a client of a new etcd, and a context that ends if the test hangs.
func startEtcd(t *testing.T, options ...grpc.DialOption) (context.Context, *clientv3.Client) {
	etcd, err := embedded.Start(t.Context(), t.TempDir())
	must(t, err)
	t.Cleanup(etcd.Close)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{etcd.Endpoint()}, Logger: zap.NewNop(), DialOptions: options})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx, client
}

// recorder is an Observer that describes each call.
type recorder chan string

func (r recorder) Listed(alive sets.Set[types.UID])   { r <- fmt.Sprint("listed ", sets.List(alive)) }
func (r recorder) Returned(peer types.UID)            { r <- fmt.Sprint("returned ", peer) }
func (r recorder) Overloaded(is bool)                 { r <- fmt.Sprint("overloaded ", is) }
func (r recorder) Lapsed(peer types.UID, cause Cause) { r <- fmt.Sprintf("lapsed %s: %s", peer, cause) }

func (r recorder) want(ctx context.Context, t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for len(got) < len(want) && ctx.Err() == nil {
		select {
		case call := <-r:
			got = append(got, call)
		case <-ctx.Done():
		}
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the observer was told %q, want %q", got, want)
	}
}

func TestTheWatchTellsASilentPeerFromALostReplica(t *testing.T) {
	t.Parallel()
	ctx, client := startEtcd(t)
	lostCtx, lose := context.WithCancel(ctx)
	defer lose()
	lost, other := NewStreamKeys(client, "/leases"), NewStreamKeys(client, "/leases")
	go lost.Run(lostCtx)
	go other.Run(ctx)
	for _, peer := range []types.UID{"moved", "silent", "stranded", "stranded"} {
		lost.Add(peer)
	}
	must(t, lost.Flush(ctx))
	calls := make(recorder, 16)
	store := NewStore(client, "/leases", metrics.NewKubeRegistry().MustRegister)
	go func() { _ = store.Watch(ctx, calls) }()
	calls.want(ctx, t, "listed [moved silent stranded]", "overloaded false")

	must(t, store.Grant(ctx, "plain", "record", time.Minute))
	must(t, store.Revoke(ctx, "plain", "record"))
	calls.want(ctx, t, "returned plain", "lapsed plain: not renewed")
	lost.Remove("stranded") // It has another stream.
	lost.Remove("silent")
	calls.want(ctx, t, "lapsed silent: stream silent")
	other.Add("moved")
	must(t, other.Flush(ctx))
	go lost.PublishOverload(lostCtx, func() bool { return true })
	calls.want(ctx, t, "overloaded true")
	lose()
	calls.want(ctx, t, "overloaded false", "lapsed stranded: replica lost")
	other.Add("stranded")
	calls.want(ctx, t, "returned stranded")
}

func TestALostReplicaIsTheCauseEvenIfAnOlderKeyGoesLast(t *testing.T) {
	t.Parallel()
	ctx, client := startEtcd(t)
	lostCtx, lose := context.WithCancel(ctx)
	defer lose()
	lost, other := NewStreamKeys(client, "/leases"), NewStreamKeys(client, "/leases")
	go lost.Run(lostCtx)
	go other.Run(ctx)
	add := func(keys *StreamKeys, peer types.UID) {
		keys.Add(peer)
		must(t, keys.Flush(ctx))
	}
	calls := make(recorder, 16)
	store := NewStore(client, "/leases", metrics.NewKubeRegistry().MustRegister)
	must(t, store.Grant(ctx, "listed", "record", time.Minute))
	add(lost, "listed")
	go func() { _ = store.Watch(ctx, calls) }()
	calls.want(ctx, t, "listed [listed]", "overloaded false")
	add(other, "arrived")
	add(lost, "arrived")
	add(lost, "left")
	add(other, "left")
	add(other, "resumed")
	add(lost, "resumed")
	calls.want(ctx, t, "returned arrived", "returned left", "returned resumed")

	id := lost.current.Load().id
	lose()
	_, err := client.Revoke(ctx, id)
	must(t, err)
	must(t, store.Revoke(ctx, "listed", "record"))
	calls.want(ctx, t, "lapsed listed: replica lost")
	other.Remove("arrived")
	calls.want(ctx, t, "lapsed arrived: replica lost")
	other.Remove("left")
	calls.want(ctx, t, "lapsed left: stream silent")
	must(t, store.Grant(ctx, "resumed", "record", time.Minute))
	must(t, store.Revoke(ctx, "resumed", "record"))
	other.Remove("resumed")
	calls.want(ctx, t, "lapsed resumed: stream silent")
}

func TestALateWriteCannotBringADeletedKeyBack(t *testing.T) {
	t.Parallel()
	// The first transaction times out, and reaches etcd only when the test delivers it.
	delayed := make(chan *etcdserverpb.TxnRequest, 1)
	var seen bool
	ctx, client := startEtcd(t, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if txn, ok := request.(*etcdserverpb.TxnRequest); ok && !seen {
				seen = true
				delayed <- txn
				return context.DeadlineExceeded
			}
			return invoke(ctx, method, request, reply, conn, options...)
		}))
	keys := NewStreamKeys(client, "/leases")
	go keys.Run(ctx)
	keys.Add("dead")
	must(t, keys.Flush(ctx))
	keys.Remove("dead")
	must(t, keys.Flush(ctx))

	_, err := clientv3.RetryKVClient(client).Txn(ctx, <-delayed)
	must(t, err)
	alive, err := NewStore(client, "/leases", metrics.NewKubeRegistry().MustRegister).Alive(ctx, "dead")
	if must(t, err); alive {
		t.Error("the dead peer has a key again")
	}
}

func TestFlushesThatGiveUpDoNotPileUp(t *testing.T) {
	t.Parallel()
	keys := NewStreamKeys(nil, "/leases")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for range 100 {
		if keys.Flush(ctx) == nil {
			t.Fatal("a flush succeeded with no writer")
		}
	}
	if len(keys.waiting) > 1 {
		t.Errorf("%d channels are kept", len(keys.waiting))
	}
}

func TestAllKeysAreWrittenAgainOnANewLease(t *testing.T) {
	t.Parallel()
	ctx, client := startEtcd(t)
	keys := NewStreamKeys(client, "/leases")
	go keys.Run(ctx)
	const peers = 3 * keysPerWrite
	for i := range peers {
		keys.Add(types.UID(fmt.Sprint("peer-", i)))
	}
	must(t, keys.Flush(ctx))
	_, err := client.Revoke(ctx, keys.current.Load().id)
	must(t, err)
	for _, err := keys.Confirm(ctx); err != nil && ctx.Err() == nil; _, err = keys.Confirm(ctx) {
		time.Sleep(time.Millisecond)
	}
	stored, err := client.Get(ctx, "/leases/peer-", clientv3.WithPrefix(), clientv3.WithCountOnly())
	if must(t, err); stored.Count != peers {
		t.Errorf("the keys were confirmed with %d of %d in etcd", stored.Count, peers)
	}
}

func TestChangesAreReportedBeforeTheirRevisionIsReached(t *testing.T) {
	t.Parallel()
	ctx, client := startEtcd(t)
	changes, reported := NewChanges(client, "/peers"), make(chan string, 1)
	go changes.Run(ctx, func(key string, _ int64) { reported <- key }, func(int64) { reported <- "anything" })
	<-reported
	for i := range 50 {
		key := fmt.Sprint("default/peer-", i)
		_, err := client.Put(ctx, "/peers/"+key, "")
		must(t, err)
		// No event tells the watch of this revision.
		elsewhere, err := client.Put(ctx, "/peers-and-others", strings.Repeat("x", i))
		must(t, err)
		must(t, changes.Await(ctx, elsewhere.Header.Revision))
		if len(reported) == 0 || <-reported != key {
			t.Fatalf("the revision was reached before %s was reported", key)
		}
	}
}

func TestChangesKnowEachObjectsLastWrite(t *testing.T) {
	t.Parallel()
	ctx, client := startEtcd(t)
	want := map[string]int64{}
	put := func(key string) {
		response, err := client.Put(ctx, "/peers/"+key, "")
		must(t, err)
		want[key] = response.Header.Revision
	}
	put("unchanged")
	put("changed")
	put("deleted")
	changes, listed := NewChanges(client, "/peers"), make(chan struct{})
	go changes.Run(ctx, func(string, int64) {}, func(int64) { close(listed) })
	<-listed
	put("changed")
	put("new")
	deletion, err := client.Delete(ctx, "/peers/deleted")
	must(t, err)
	want["deleted"] = 0
	must(t, changes.Await(ctx, deletion.Header.Revision))
	for key, revision := range want {
		if got := changes.LastWrite(key); got != revision {
			t.Errorf("the last write of %s is %d, want %d", key, got, revision)
		}
	}
}
