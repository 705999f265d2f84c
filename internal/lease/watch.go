package lease

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
)

// Ping succeeds if etcd has a quorum and this replica can reach it. It makes no revision.
func (s *Store) Ping(ctx context.Context) error {
	// The timeout is short, so that a frozen etcd member fails one ping and does not block
	// the following ones for seconds.
	_, err := s.get(ctx, renewTimeout, s.prefix, clientv3.WithCountOnly())
	return err
}

// Watch calls listed once, with the peers that are alive. It then calls changed whenever a peer
// gains its first key or loses its last. It returns when ctx ends or the watch breaks.
func (s *Store) Watch(ctx context.Context, listed func([]types.UID), changed func(peer types.UID, alive bool)) error {
	list, err := s.get(ctx, 30*time.Second, s.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return fmt.Errorf("listing lease keys: %w", err)
	}
	// A peer has two keys while one record replaces another.
	keyCounts := map[types.UID]int{}
	for _, kv := range list.Kvs {
		keyCounts[s.peerOf(kv.Key)]++
	}
	listed(slices.Collect(maps.Keys(keyCounts)))

	// Without WithRequireLeader, a watch on an etcd member that is cut off from the others would
	// stay open and deliver nothing.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range s.client.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1)) {
		if err := response.Err(); err != nil {
			return fmt.Errorf("watching lease keys: %w", err)
		}
		for _, event := range response.Events {
			switch peer := s.peerOf(event.Kv.Key); {
			case event.IsCreate():
				if keyCounts[peer]++; keyCounts[peer] == 1 {
					changed(peer, true)
				}
			case event.Type == clientv3.EventTypeDelete:
				if keyCounts[peer]--; keyCounts[peer] <= 0 {
					delete(keyCounts, peer)
					changed(peer, false)
				}
			}
		}
	}
	return errors.Join(errors.New("the watch on lease keys ended"), ctx.Err())
}

func (s *Store) peerOf(key []byte) types.UID {
	peer, _, _ := strings.Cut(strings.TrimPrefix(string(key), s.prefix), "/")
	return types.UID(peer)
}
