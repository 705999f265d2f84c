package lease

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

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
	// StreamSilent is a deletion by the stream's replica, which has allowed for its own stalls.
	StreamSilent Cause = "stream silent"
	// ReplicaLost is the end of the etcd lease of the stream's replica.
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
	// A peer has two keys while one record replaces another, or while its stream moves.
	keyCounts := map[types.UID]int{}
	for _, kv := range list.Kvs {
		peer, _ := s.splitKey(kv.Key)
		keyCounts[peer]++
	}
	observer.Listed(sets.KeySet(keyCounts).Delete(replicaMarker, overloadMarker))
	observer.Overloaded(keyCounts[overloadMarker] > 0)

	// Without WithRequireLeader, a watch on an etcd member that is cut off from the others would
	// stay open and deliver nothing.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range s.client.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1)) {
		if err := response.Err(); err != nil {
			return fmt.Errorf("watching lease keys: %w", err)
		}
		s.report(response.Events, keyCounts, observer)
	}
	return errors.Join(errors.New("the watch on lease keys ended"), ctx.Err())
}

// report applies events to keyCounts, and tells the observer what follows from them.
func (s *Store) report(events []*clientv3.Event, keyCounts map[types.UID]int, observer Observer) {
	// etcd deletes all the keys of a lapsed lease in one revision, which a watch never splits.
	lostReplicas := map[string]int64{}
	for _, event := range events {
		if peer, name := s.splitKey(event.Kv.Key); peer == replicaMarker && event.Type == clientv3.EventTypeDelete {
			lostReplicas[name] = event.Kv.ModRevision
		}
	}
	for _, event := range events {
		peer, name := s.splitKey(event.Kv.Key)
		had := keyCounts[peer] > 0
		if event.IsCreate() {
			keyCounts[peer]++
		} else if event.Type == clientv3.EventTypeDelete {
			if keyCounts[peer]--; keyCounts[peer] <= 0 {
				delete(keyCounts, peer)
			}
		}
		switch has := keyCounts[peer] > 0; {
		case has == had || peer == replicaMarker:
		case peer == overloadMarker:
			observer.Overloaded(has)
		case has:
			observer.Returned(peer)
		case lostReplicas[name] == event.Kv.ModRevision:
			observer.Lapsed(peer, ReplicaLost)
		case strings.HasPrefix(name, streamKeyPrefix):
			observer.Lapsed(peer, StreamSilent)
		default:
			observer.Lapsed(peer, NotRenewed)
		}
	}
}

func (s *Store) splitKey(key []byte) (peer types.UID, name string) {
	uid, name, _ := strings.Cut(strings.TrimPrefix(string(key), s.prefix), "/")
	return types.UID(uid), name
}
