package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Ping succeeds if etcd has a quorum and this replica can reach it. It makes no revision.
func (s *Store) Ping(ctx context.Context) error {
	// The timeout is short, so that a frozen etcd member fails one ping and does not block
	// the following ones for seconds.
	_, err := s.get(ctx, renewTimeout, s.prefix, clientv3.WithCountOnly())
	return err
}

// Cause is why a key went.
type Cause string

// The causes of a lapse.
const (
	// NotRenewed is the end of a plain heartbeat's etcd lease.
	NotRenewed Cause = "not renewed"
	// PerhapsRevoked is the same while a member of etcd is away. If that was etcd's leader and was frozen, it
	// may revoke every lease as it resumes. Watch cannot tell, and reports NotRenewed.
	PerhapsRevoked Cause = "perhaps revoked"
	// StreamSilent is a deletion by the stream's replica, which has allowed for its own stalls.
	StreamSilent Cause = "stream silent"
	// ReplicaLost is the end of the etcd lease of the replica that had the peer's newest key.
	ReplicaLost Cause = "replica lost"
)

// Observer is told what the keys say. Watch calls it from one goroutine.
type Observer interface {
	// Listed comes first, with the peers that are alive.
	Listed(alive sets.Set[types.UID])
	// Returned says that a peer has gained its first key.
	Returned(peer types.UID)
	// Lapsed says that a peer has lost its last key.
	Lapsed(peer types.UID, cause Cause)
	// Overloaded says whether any replica is overloaded.
	Overloaded(bool)
}

// Watch keeps an observer up to date. It returns when ctx ends or the watch breaks.
func (s *Store) Watch(ctx context.Context, observer Observer) error {
	list, err := s.get(ctx, 30*time.Second, s.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return fmt.Errorf("listing lease keys: %w", err)
	}
	keys := newKeyTracker()
	slices.SortFunc(list.Kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) })
	for _, kv := range list.Kvs {
		keys.created(s.splitKey(kv.Key))
	}
	observer.Listed(sets.KeySet(keys.counts).Delete(replicaMarker, overloadMarker))
	observer.Overloaded(keys.counts[overloadMarker] > 0)

	// Without WithRequireLeader, a watch on an etcd member that is cut off from the others would
	// stay open and deliver nothing.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range s.client.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1)) {
		if err := response.Err(); err != nil {
			return fmt.Errorf("watching lease keys: %w", err)
		}
		s.report(response.Events, keys, observer)
	}
	return errors.Join(errors.New("the watch on lease keys ended"), ctx.Err())
}

// report applies events to keys, and tells the observer what follows from them.
func (s *Store) report(events []*clientv3.Event, keys *keyTracker, observer Observer) {
	// etcd deletes all the keys of a lapsed lease in one revision, which a watch never splits.
	lostReplicas := map[string]int64{}
	for _, event := range events {
		if peer, name := s.splitKey(event.Kv.Key); peer == replicaMarker && event.Type == clientv3.EventTypeDelete {
			lostReplicas[name] = event.Kv.ModRevision
		}
	}
	for _, event := range events {
		peer, name := s.splitKey(event.Kv.Key)
		had := keys.counts[peer] > 0
		var cause Cause
		if event.IsCreate() {
			keys.created(peer, name)
		} else if event.Type == clientv3.EventTypeDelete {
			cause = keys.deleted(peer, name, lostReplicas[name] == event.Kv.ModRevision)
		}
		switch has := keys.counts[peer] > 0; {
		case has == had || peer == replicaMarker:
		case peer == overloadMarker:
			observer.Overloaded(has)
		case has:
			observer.Returned(peer)
		default:
			observer.Lapsed(peer, cause)
		}
	}
}

// keyTracker follows each peer's keys. A peer has several while one record replaces another, and for up
// to a lease duration after its stream has opened or moved.
type keyTracker struct {
	counts map[types.UID]int
	// newest has the name of a peer's newest key, if it has older ones too.
	newest map[types.UID]string
	// stranded is the peers whose newest key was lost with its replica. An older one that is left says
	// nothing of when they were last heard.
	stranded sets.Set[types.UID]
}

func newKeyTracker() *keyTracker {
	return &keyTracker{counts: map[types.UID]int{}, newest: map[types.UID]string{}, stranded: sets.New[types.UID]()}
}

func (k *keyTracker) created(peer types.UID, name string) {
	if k.counts[peer]++; k.counts[peer] > 1 {
		k.newest[peer] = name
	}
	k.stranded.Delete(peer)
}

// deleted returns the cause of the lapse if that was the peer's last key.
func (k *keyTracker) deleted(peer types.UID, name string, withReplica bool) Cause {
	k.counts[peer]--
	if withReplica && (k.counts[peer] <= 0 || k.newest[peer] == name) {
		k.stranded.Insert(peer)
	}
	if k.counts[peer] <= 1 {
		delete(k.newest, peer)
	}
	if k.counts[peer] > 0 {
		return ""
	}
	delete(k.counts, peer)
	switch {
	case k.stranded.Has(peer):
		k.stranded.Delete(peer)
		return ReplicaLost
	case strings.HasPrefix(name, streamKeyPrefix):
		return StreamSilent
	default:
		return NotRenewed
	}
}

func (s *Store) splitKey(key []byte) (peer types.UID, name string) {
	uid, name, _ := strings.Cut(strings.TrimPrefix(string(key), s.prefix), "/")
	return types.UID(uid), name
}
