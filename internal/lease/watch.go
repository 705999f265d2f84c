package lease

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
)

// Ping succeeds if etcd has a quorum and this replica can reach it. It makes no revision.
func (s *Store) Ping(ctx context.Context) error {
	// Short, so that a frozen member costs one failed ping and not seconds of them.
	return s.call(ctx, renewTimeout, func(ctx context.Context) error {
		_, err := s.client.Get(ctx, s.prefix, clientv3.WithCountOnly())
		return err
	})
}

// Watch passes listed the peers that are alive, and then tells changed of each
// that gains its first tenure or loses its last. It returns when it cannot go on.
func (s *Store) Watch(ctx context.Context, listed func([]types.UID), changed func(peer types.UID, alive bool)) error {
	var list *clientv3.GetResponse
	err := s.call(ctx, 30*time.Second, func(ctx context.Context) (err error) {
		list, err = s.client.Get(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
		return err
	})
	if err != nil {
		return fmt.Errorf("listing lease keys: %w", err)
	}
	tenures := map[types.UID]int{}
	var alive []types.UID
	for _, kv := range list.Kvs {
		peer := s.peerOf(kv.Key)
		if tenures[peer]++; tenures[peer] == 1 {
			alive = append(alive, peer)
		}
	}
	listed(alive)

	// A member that is cut off from its leader would otherwise just fall silent.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range s.client.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1)) {
		if err := response.Err(); err != nil {
			return fmt.Errorf("watching lease keys: %w", err)
		}
		for _, event := range response.Events {
			switch peer := s.peerOf(event.Kv.Key); {
			case event.IsCreate():
				if tenures[peer]++; tenures[peer] == 1 {
					changed(peer, true)
				}
			case event.Type == clientv3.EventTypeDelete:
				if tenures[peer]--; tenures[peer] <= 0 {
					delete(tenures, peer)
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
