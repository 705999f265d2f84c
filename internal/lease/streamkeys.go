package lease

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// replicaTTL is how long the keys of a lost replica go on saying that its peers are alive.
	replicaTTL = 4 * time.Second
	// keysPerWrite is below etcd's default limit of 128 operations in a transaction.
	keysPerWrite = 100
	retryPause   = 50 * time.Millisecond

	streamKeyPrefix = "stream-"
)

// These stand in a key in place of a peer's UID. To the first release they are peers that do not exist.
const (
	// replicaMarker has one key for each replica's etcd lease. Its value numbers the replica's writes.
	replicaMarker types.UID = "replica"
	// overloadMarker has one key for each replica that is overloaded.
	overloadMarker types.UID = "overloaded"
)

var errReplicaLeaseLost = errors.New("this replica's etcd lease has lapsed")

// StreamKeys keeps a key in etcd for each peer that is alive on a stream to this replica:
// PREFIX/PEER-UID/stream-REPLICA. All hang on one etcd lease, whose ID is REPLICA. If that lapses,
// as when the process was frozen, the keys are written again on a new one.
type StreamKeys struct {
	client *clientv3.Client
	prefix string
	// current is nil unless every key has been written on an etcd lease.
	current atomic.Pointer[replicaLease]
	wake    chan struct{}

	mu sync.Mutex
	// users counts the calls of Add that Remove has not undone.
	users map[types.UID]int
	// changed is the peers whose key must be written or deleted.
	changed sets.Set[types.UID]
	// waiting has the channels of Flush. The writer closes the first few, as many as writing says,
	// when the changes that it has taken up are in etcd. Later calls share one more.
	waiting []chan struct{}
	writing int
}

type replicaLease struct {
	id clientv3.LeaseID
	// lose makes Run begin again with a new lease.
	lose   context.CancelCauseFunc
	writes uint64
}

// NewStreamKeys takes the same keyPrefix as NewStore.
func NewStreamKeys(client *clientv3.Client, keyPrefix string) *StreamKeys {
	return &StreamKeys{
		client: client, prefix: asDirectory(keyPrefix), wake: make(chan struct{}, 1),
		users: map[types.UID]int{}, changed: sets.New[types.UID](),
	}
}

// Add gives a peer its key, until Remove has been called as often.
func (k *StreamKeys) Add(peer types.UID) { k.count(peer, 1) }

// Remove undoes one Add.
func (k *StreamKeys) Remove(peer types.UID) { k.count(peer, -1) }

func (k *StreamKeys) count(peer types.UID, delta int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	before := k.users[peer]
	if k.users[peer] += delta; k.users[peer] == 0 {
		delete(k.users, peer)
	}
	if before == 0 || before+delta == 0 {
		k.changed.Insert(peer)
		k.wakeWriter()
	}
}

func (k *StreamKeys) wakeWriter() {
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

// Flush waits until the changes so far are in etcd.
func (k *StreamKeys) Flush(ctx context.Context) error {
	k.mu.Lock()
	if len(k.waiting) == k.writing {
		k.waiting = append(k.waiting, make(chan struct{}))
	}
	written := k.waiting[k.writing]
	k.wakeWriter()
	k.mu.Unlock()
	select {
	case <-written:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("writing a stream's key: %w", ctx.Err())
	}
}

// HasLease says whether the keys have been written, so that Confirm can succeed.
func (k *StreamKeys) HasLease() bool { return k.current.Load() != nil }

// Confirm checks by a linearizable read that the keys are still in etcd, and returns etcd's revision.
func (k *StreamKeys) Confirm(ctx context.Context) (revision int64, err error) {
	lease := k.current.Load()
	if lease == nil {
		return 0, errReplicaLeaseLost
	}
	response, err := k.client.Get(ctx, k.key(replicaMarker, lease), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	if response.Count == 0 {
		lease.lose(errReplicaLeaseLost)
		return 0, errReplicaLeaseLost
	}
	return response.Header.Revision, nil
}

// PublishOverload tells the leader, until ctx ends, whenever overloaded is true.
func (k *StreamKeys) PublishOverload(ctx context.Context, overloaded func() bool) {
	var published bool
	wait.UntilWithContext(ctx, func(context.Context) {
		now := overloaded()
		if now && !published {
			k.Add(overloadMarker)
		} else if published && !now {
			k.Remove(overloadMarker)
		}
		published = now
	}, 100*time.Millisecond)
}

// Run writes the keys until ctx ends. It takes no etcd lease before the first key. It leaves the last
// one to lapse, so that the keys outlast a restart, and cover peers while they move.
func (k *StreamKeys) Run(ctx context.Context) {
	select {
	case <-k.wake:
	case <-ctx.Done():
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := k.runOneLease(ctx); errors.Is(err, errReplicaLeaseLost) {
			klog.FromContext(ctx).Info("Writing the keys of the lease streams again", "reason", err)
		}
	}, retryPause)
}

func (k *StreamKeys) runOneLease(ctx context.Context) error {
	ctx, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	lease := &replicaLease{lose: lose}
	if err := k.grant(ctx, lease); err != nil {
		return err
	}
	go k.keepAlive(ctx, lease)
	defer k.current.Store(nil)

	k.mu.Lock()
	k.changed = sets.KeySet(k.users)
	k.mu.Unlock()
	for k.writeChanges(ctx, lease) {
		select {
		case <-k.wake:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

func (k *StreamKeys) grant(ctx context.Context, lease *replicaLease) error {
	ctx, cancel := context.WithTimeout(ctx, replicaTTL/2)
	defer cancel()
	granted, err := k.client.Grant(ctx, int64(replicaTTL/time.Second))
	if err != nil {
		return err
	}
	lease.id = granted.ID
	_, err = k.client.Put(ctx, k.key(replicaMarker, lease), writeNumber(0), clientv3.WithLease(lease.id))
	return err
}

func (k *StreamKeys) keepAlive(ctx context.Context, lease *replicaLease) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, renewTimeout)
		defer cancel()
		if _, err := k.client.KeepAliveOnce(ctx, lease.id); errors.Is(err, rpctypes.ErrLeaseNotFound) {
			lease.lose(errReplicaLeaseLost)
		}
	}, replicaTTL/8)
}

// writeChanges brings etcd up to date. It retries until it has, and returns false if ctx ends first.
func (k *StreamKeys) writeChanges(ctx context.Context, lease *replicaLease) bool {
	k.mu.Lock()
	changed := slices.Collect(maps.Keys(k.changed))
	k.changed, k.writing = sets.New[types.UID](), len(k.waiting)
	k.mu.Unlock()

	for peers := range slices.Chunk(changed, keysPerWrite) {
		_ = wait.PollUntilContextCancel(ctx, retryPause, true, func(ctx context.Context) (bool, error) {
			return k.write(ctx, lease, peers) == nil, nil
		})
	}
	if ctx.Err() != nil {
		return false
	}
	k.current.Store(lease)
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, written := range k.waiting[:k.writing] {
		close(written)
	}
	k.waiting, k.writing = k.waiting[k.writing:], 0
	return true
}

// write numbers its transaction, and etcd refuses it after one with a higher number. Otherwise a put
// that timed out could be applied after the key's deletion, and keep a dead peer alive for ever.
func (k *StreamKeys) write(ctx context.Context, lease *replicaLease, peers []types.UID) error {
	lease.writes++
	marker, number := k.key(replicaMarker, lease), writeNumber(lease.writes)
	operations := []clientv3.Op{clientv3.OpPut(marker, number, clientv3.WithLease(lease.id))}
	k.mu.Lock()
	for _, peer := range peers {
		if k.users[peer] > 0 {
			operations = append(operations, clientv3.OpPut(k.key(peer, lease), "", clientv3.WithLease(lease.id)))
		} else {
			operations = append(operations, clientv3.OpDelete(k.key(peer, lease)))
		}
	}
	k.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, replicaTTL/2)
	defer cancel()
	response, err := k.client.Txn(ctx).If(clientv3.Compare(clientv3.Value(marker), "<", number)).Then(operations...).Commit()
	if err == nil && !response.Succeeded {
		err = errReplicaLeaseLost
		lease.lose(err)
	}
	return err
}

// writeNumber has a fixed width, because etcd compares values as bytes.
func writeNumber(n uint64) string { return fmt.Sprintf("%016x", n) }

func (k *StreamKeys) key(peer types.UID, lease *replicaLease) string {
	return fmt.Sprintf("%s%s/%s%x", k.prefix, peer, streamKeyPrefix, int64(lease.id))
}
